//! Bounds the client's messages, and answers a line that is not JSON. rmcp would pass over that, and its
//! sender would wait for ever.

use std::io;

use rmcp::model::RequestId;
use rmcp::service::{RxJsonRpcMessage, TxJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer};
use serde::Deserialize;
use serde_json::Value;
use tokio::io::{
    AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream,
};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

const BUFFER: usize = 64 << 10;
const LONGEST_MESSAGE: u64 = 32 << 20;

type Outgoing = TxJsonRpcMessage<RoleServer>;

pub(super) struct CheckedLines<W: AsyncWrite> {
    inner: AsyncRwTransport<RoleServer, DuplexStream, W>,
    errors: mpsc::Receiver<Outgoing>,
    tasks: JoinSet<io::Result<()>>,
}

impl<W: AsyncWrite + Send + Unpin + 'static> CheckedLines<W> {
    /// Also returns the reading of the input, which the caller must drive until that ends.
    pub(super) fn new(
        input: impl AsyncRead + Unpin,
        output: W,
    ) -> (Self, impl Future<Output = io::Result<()>>) {
        let (checked, from_checker) = tokio::io::duplex(BUFFER);
        let (rejected, errors) = mpsc::channel(1);
        let inner = AsyncRwTransport::new(from_checker, output);
        (Self { inner, errors, tasks: JoinSet::new() }, check_lines(input, checked, rejected))
    }
}

async fn check_lines(
    input: impl AsyncRead + Unpin,
    mut checked: DuplexStream,
    rejected: mpsc::Sender<Outgoing>,
) -> io::Result<()> {
    let mut input = BufReader::with_capacity(BUFFER, input);
    loop {
        let mut line = Vec::new();
        match (&mut input).take(LONGEST_MESSAGE).read_until(b'\n', &mut line).await? as u64 {
            0 => return Ok(()),
            LONGEST_MESSAGE => return Err(io::Error::other("it exceeds 32 MiB")),
            _ => {}
        }
        match parse_error(&line) {
            Some(reply) => rejected.send(reply).await.map_err(io::Error::other)?,
            None => checked.write_all(&line).await?,
        }
    }
}

fn parse_error(line: &[u8]) -> Option<Outgoing> {
    /// Strings that are skipped are not decoded, so the id can be read beside a lone surrogate.
    #[derive(Deserialize)]
    struct Envelope {
        id: RequestId,
    }

    let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(line);
    let reason = match serde_json::from_str::<Value>(&text) {
        _ if text.trim().is_empty() => return None,
        Ok(_) => str::from_utf8(line).err()?.to_string(),
        Err(error) => error.to_string(),
    };
    let id = serde_json::from_str::<Envelope>(&text).ok().map(|envelope| envelope.id);
    let error = ErrorData::parse_error(format!("the message is not valid JSON: {reason}"), None);
    Some(Outgoing::error(error, id))
}

impl<W: AsyncWrite + Send + Unpin + 'static> Transport<RoleServer> for CheckedLines<W> {
    type Error = io::Error;

    fn send(&mut self, message: Outgoing) -> impl Future<Output = io::Result<()>> + Send + 'static {
        self.inner.send(message)
    }

    async fn receive(&mut self) -> Option<RxJsonRpcMessage<RoleServer>> {
        loop {
            // This future may be dropped at any moment, so a reply is sent by a task of its own.
            tokio::select! {
                biased;
                Some(error) = self.errors.recv() => drop(self.tasks.spawn(self.inner.send(error))),
                Some(_) = self.tasks.join_next() => {}
                message = self.inner.receive() => return message,
            }
        }
    }

    async fn close(&mut self) -> io::Result<()> {
        self.inner.close().await
    }
}
