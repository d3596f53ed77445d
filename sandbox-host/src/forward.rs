//! Carries connections from the host's loopback to a port in the sandbox.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, ForwardedPort, Result};
use cofferdam_wire::Request;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::channel::{Channel, Phase, Purpose, socket};

/// Further clients wait in the listener's queue.
const MOST_CONNECTIONS: usize = 256;
const PAUSE_AFTER_AN_ERROR: Duration = Duration::from_millis(100);

pub(crate) async fn forward(
    (spec, channel): (Spec, Arc<Channel>),
    port: u16,
    host_port: u16,
) -> Result<ForwardedPort> {
    channel.closed().map_or(Ok(()), |closed| Err(Error::from(closed)))?;
    let failed = |error| Error::io("listen on", format!("127.0.0.1:{host_port}"), error);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, host_port)).await.map_err(failed)?;
    let address = listener.local_addr().map_err(failed)?;
    let serve = async move {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                _ = channel.reaches(|phase| matches!(phase, Phase::Gone(_))) => return,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < MOST_CONNECTIONS => match accepted {
                    Ok((client, _)) => _ = connections.spawn(relay(spec.clone(), channel.clone(), client, port)),
                    Err(_) => tokio::time::sleep(PAUSE_AFTER_AN_ERROR).await,
                },
            }
        }
    };
    Ok(ForwardedPort::new(address, JoinSet::from_iter([serve])))
}

async fn relay(spec: Spec, channel: Arc<Channel>, mut client: TcpStream, port: u16) -> Result<()> {
    let _in_use = spec.in_use()?;
    let stream =
        channel.open(&Request::Dial(port), Purpose("connect to", port.to_string().into()))?;
    let (mut server, peer) = socket::split(stream);
    // Without this option, the connection is only slower.
    client.set_nodelay(true).ok();
    match tokio::io::copy_bidirectional(&mut client, &mut server).await {
        Ok(_) => peer.close().await,
        // The client must not take a stream that was cut off for a whole one.
        Err(_) => _ = client.set_zero_linger(),
    }
    Ok(())
}
