//! `cofferdam allow`, `deny`, `revoke` and `publish`.

use cofferdam::Result;
use cofferdam::named::Amendment;
use cofferdam::text::printable;

use crate::output::say;

pub(crate) async fn amend(name: &str, amendment: Amendment) -> Result<u8> {
    let named = super::open(name)?;
    named.amend(amendment.clone()).await?;
    match amendment {
        Amendment::Allow(text) => say(format_args!("{name} may reach {}", printable(text))),
        Amendment::Deny(text) => say(format_args!("{name} cannot reach {}", printable(text))),
        Amendment::Revoke(text) => say(format_args!("{name} cannot use {}", printable(text))),
        Amendment::Publish { inside, .. } => match named.record()?.ports.last() {
            Some(port) if named.is_running() => {
                say(format_args!("port {inside} is at http://127.0.0.1:{}", port.on_host));
            }
            _ => say(format_args!("port {inside} is published when {name} starts")),
        },
    }
    Ok(0)
}
