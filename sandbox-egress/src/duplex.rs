//! Byte streams in both directions.

use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::refusal::Refusal;

/// A byte stream in both directions.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Duplex for T {}

/// Copies to the end, and passes that on too. The buffer grows only with the traffic.
pub(crate) async fn pump(
    mut from: impl io::AsyncRead + Unpin,
    to: &mut (impl io::AsyncWrite + Unpin),
    mut buffer: Vec<u8>,
) -> Result<(), Refusal> {
    const LARGEST_BUFFER: usize = 128 << 10;
    while from.read_buf(&mut buffer).await.map_err(Refusal::upstream)? > 0 {
        to.write_all(&buffer).await.and(to.flush().await).map_err(Refusal::upstream)?;
        let wanted = (2 * buffer.len()).min(LARGEST_BUFFER);
        buffer.clear();
        buffer.reserve_exact(wanted);
    }
    // All data has been passed on, and the other side may have closed already.
    to.shutdown().await.ok();
    Ok(())
}
