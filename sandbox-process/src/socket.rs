//! The host's end of the socket to the guest.
//!
//! Tokio's own socket always waits for room to write, so the kernel would wake the application each time
//! the guest reads a message. This one waits for room only while there is none. It reads through
//! Tokio's type for pipes, which waits for input alone.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::unix::pipe::Receiver;
use tokio::runtime::Handle;

pub(crate) struct Reader(Arc<Receiver>);

pub(crate) struct Writer {
    socket: Arc<Receiver>,
    /// A second descriptor, through which writes go while they must wait for room.
    waiting: Option<tokio::net::UnixStream>,
    /// Any thread may write, and need not be in the runtime.
    runtime: Handle,
}

pub(crate) fn split(socket: UnixStream) -> io::Result<(Reader, Writer)> {
    socket.set_nonblocking(true)?;
    let socket = Arc::new(Receiver::from_owned_fd_unchecked(socket.into())?);
    Ok((Reader(socket.clone()), Writer { socket, waiting: None, runtime: Handle::current() }))
}

impl AsyncRead for Reader {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(context))?;
            let before = buffer.filled().len();
            let read = self.0.try_io(|| {
                let count = rustix::io::read(&self.0, buffer.initialize_unfilled())?;
                buffer.advance(count);
                // A short read has emptied the socket, and saying so spares the call that would find that out.
                let is_emptied = count > 0 && buffer.remaining() > 0;
                if is_emptied { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
            });
            match read {
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    return Poll::Ready(Err(error));
                }
                Err(_) if buffer.filled().len() == before => {}
                _ => return Poll::Ready(Ok(())),
            }
        }
    }
}

impl Writer {
    fn second_descriptor(&self) -> io::Result<tokio::net::UnixStream> {
        let _entered = self.runtime.enter();
        tokio::net::UnixStream::from_std(self.socket.as_fd().try_clone_to_owned()?.into())
    }
}

impl AsyncWrite for Writer {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.waiting.is_none() {
            match rustix::net::send(&self.socket, data, SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => self.waiting = self.second_descriptor().ok(),
                sent => return Poll::Ready(sent.map_err(Into::into)),
            }
        }
        let Some(waiting) = &mut self.waiting else {
            // A lack of descriptors must not cost the sandbox, so the write is tried again.
            context.waker().wake_by_ref();
            return Poll::Pending;
        };
        let count = ready!(Pin::new(waiting).poll_write(context, data))?;
        if count == data.len() {
            self.waiting = None;
        }
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(rustix::net::shutdown(&self.socket, Shutdown::Write).map_err(Into::into))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[test]
    fn more_than_the_socket_holds_arrives_whole_and_the_second_descriptor_is_given_back() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let data: Vec<u8> = (0..1u32 << 20).flat_map(u32::to_le_bytes).collect();
        let (mut reader, mut writer) = runtime.block_on(async { split(ours) }).unwrap();

        // Nobody reads yet, and this thread is outside the runtime.
        let mut context = Context::from_waker(std::task::Waker::noop());
        let mut sent = 0;
        while let Poll::Ready(count) = Pin::new(&mut writer).poll_write(&mut context, &data[sent..])
        {
            sent += count.unwrap();
        }
        assert!(writer.waiting.is_some());

        let guest = std::thread::spawn(move || {
            let mut received = Vec::new();
            theirs.read_to_end(&mut received).unwrap();
            received
        });
        runtime.block_on(async {
            writer.write_all(&data[sent..]).await.unwrap();
            assert!(writer.waiting.is_none());
            writer.shutdown().await.unwrap();
            assert_eq!(reader.read(&mut [0]).await.unwrap(), 0);
        });
        assert!(guest.join().unwrap() == data);
    }
}
