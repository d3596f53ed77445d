//! A container's attached streams, as a plain byte stream.

use cofferdam_host::contained::StderrHead;
use cofferdam_host::wire::MAX_DATA;
use cofferdam_host::wire::pod::OutputCipher;
use cofferdam_runtime::{Error, PlatformProblem, Result};
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::task::JoinSet;
use tokio_tungstenite::tungstenite::Message;

use crate::api::{Api, retry};

// Each message begins with the number of its stream.
const INPUT: u8 = 0;
const OUTPUT: u8 = 1;

/// Dropping this value ends the guest's input, and so the guest.
pub(crate) struct Attachment {
    pub(crate) stderr: StderrHead,
    _pump: JoinSet<()>,
}

pub(crate) async fn attach(
    api: &Api,
    pod: &str,
    container: &str,
) -> Result<(DuplexStream, Attachment)> {
    let path = api.core(&format!(
        "pods/{pod}/attach?container={container}&stdin=true&stdout=true&stderr=true"
    ));
    let request = hyper::Request::get(path).body(Vec::new()).map_err(Error::other)?;
    let connection = retry(|| async { Ok(api.client.connect(request.clone()).await?) }).await;
    let connection = connection.map_err(|refusal| match refusal.code {
        500.. => {
            Error::Platform { problem: PlatformProblem::ConnectionLost, reason: refusal.message }
        }
        _ => api.explain(refusal),
    })?;
    let mut key = [0; 32];
    getrandom::fill(&mut key).map_err(|error| Error::Other(error.to_string().into()))?;

    let (ours, theirs) = tokio::io::duplex(4 * MAX_DATA);
    let stderr = StderrHead::default();
    let (mut from_host, mut to_host) = tokio::io::split(theirs);
    let (mut sink, mut stream) = connection.into_stream().split();
    let sending = async move {
        let mut message = [&[INPUT][..], &key].concat();
        while message.len() > 1 {
            sink.send(Message::binary(message)).await.ok()?;
            message = Vec::with_capacity(1 + MAX_DATA);
            message.push(INPUT);
            from_host.read_buf(&mut message).await.ok()?;
        }
        sink.close().await.ok()
    };
    let noted = stderr.clone();
    let mut cipher = OutputCipher::new(key);
    let receiving = async move {
        while let Some(Ok(message)) = stream.next().await {
            let Message::Binary(message) = message else { continue };
            match Vec::from(message).split_first_mut() {
                Some((&mut OUTPUT, data)) => {
                    cipher.apply(data);
                    to_host.write_all(data).await.ok()?;
                }
                Some((_, text)) if !text.ends_with(br#""status":"Success"}"#) => noted.add(text),
                _ => {}
            }
        }
        to_host.shutdown().await.ok()
    };
    let pump = JoinSet::from_iter([async { _ = tokio::join!(sending, receiving) }]);
    Ok((ours, Attachment { stderr, _pump: pump }))
}
