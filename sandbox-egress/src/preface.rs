//! What a client's first bytes say about its protocol.

use std::io;

use std::time::Duration;

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::Duplex;
use crate::dial::DIAL_TIMEOUT;

const LONGEST_PREFACE: usize = 64 << 10;
/// A client of another protocol may send a word, and wait for its answer.
const REST_OF_LINE: Duration = Duration::from_millis(500);
const HTTP2: &[u8] = b"PRI * HTTP/2";

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Preface {
    Tls(Hello),
    /// The bytes start like TLS, but are no ClientHello that can be read.
    BadTls(String),
    Http {
        is_version_2: bool,
    },
    /// No web server would take it for the start of a request.
    Foreign,
    Unknown,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Hello {
    pub(crate) name: Option<String>,
    pub(crate) protocols: Vec<Vec<u8>>,
}

/// Returns `None` while more bytes could change the answer.
pub(crate) fn classify(bytes: &[u8]) -> Option<Preface> {
    match bytes {
        [] | [0x16] => return None,
        [0x16, 3, ..] => return client_hello(bytes),
        [0x14..=0x17, 3, ..] => {
            return Some(Preface::BadTls("it does not start with a handshake".into()));
        }
        [0, ..] => return Some(Preface::Foreign),
        _ => {}
    }
    let text = bytes.trim_ascii_start();
    let end = text.iter().position(|byte| byte.is_ascii_control() && *byte != b'\t');
    let line = &text[..end.unwrap_or(text.len())];
    let method = line.split(u8::is_ascii_whitespace).next().unwrap_or_default();
    if end.is_none() {
        return (!method.iter().all(u8::is_ascii_graphic)).then_some(Preface::Unknown);
    }
    if memchr::memmem::find(line, b" HTTP/").is_some() {
        return Some(Preface::Http { is_version_2: line.starts_with(HTTP2) });
    }
    let is_ssh = bytes.starts_with(b"SSH-2.0-") && !line.contains(&b'/');
    Some(if is_ssh { Preface::Foreign } else { Preface::Unknown })
}

fn client_hello(mut bytes: &[u8]) -> Option<Preface> {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        if let Err(error) = acceptor.read_tls(&mut bytes) {
            return Some(Preface::BadTls(error.to_string()));
        }
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(accepted)) => {
                let hello = accepted.client_hello();
                let protocols = hello.alpn().into_iter().flatten().map(Vec::from).collect();
                return Some(Preface::Tls(Hello {
                    name: hello.server_name().map(Into::into),
                    protocols,
                }));
            }
            Err((error, _)) => return Some(Preface::BadTls(error.to_string())),
        }
    }
    None
}

/// Reads into `seen` until the protocol is clear. It waits for the first byte without limit.
pub(crate) async fn sniff(
    client: &mut (impl AsyncRead + Unpin),
    seen: &mut Vec<u8>,
) -> io::Result<Preface> {
    if client.read_buf(seen).await? == 0 {
        return Ok(Preface::Unknown);
    }
    let is_tls = seen[0] == 0x16;
    let began = tokio::time::Instant::now();
    loop {
        if let Some(preface) = classify(seen) {
            return Ok(preface);
        }
        let looks_like_http =
            seen.split(|byte| *byte == b' ').nth(1).is_some_and(|target| target.starts_with(b"/"));
        let deadline = began + if is_tls || looks_like_http { DIAL_TIMEOUT } else { REST_OF_LINE };
        let has_room = seen.len() < LONGEST_PREFACE;
        if !has_room
            || tokio::time::timeout_at(deadline, client.read_buf(seen)).await.unwrap_or(Ok(0))? == 0
        {
            return Ok(match (is_tls, looks_like_http) {
                (true, _) => Preface::BadTls("it is incomplete, or over 64 KiB".into()),
                (_, true) => Preface::Http { is_version_2: false },
                _ => Preface::Unknown,
            });
        }
    }
}

/// A stream with bytes that were already read put back in front.
pub(crate) fn replayed(seen: Vec<u8>, rest: impl Duplex) -> impl Duplex {
    let (reader, writer) = tokio::io::split(rest);
    tokio::io::join(io::Cursor::new(seen).chain(reader), writer)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio::io::AsyncWriteExt;

    use super::*;

    fn hello() -> Vec<u8> {
        let builder = rustls::ClientConfig::builder_with_provider(crate::tls::provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let mut config =
            builder.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
        config.max_fragment_size = Some(64);
        let mut client =
            rustls::ClientConnection::new(Arc::new(config), "a.test".try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        while client.write_tls(&mut bytes).unwrap() > 0 {}
        bytes
    }

    #[test]
    fn a_server_name_is_found_across_records_and_not_before_the_end() {
        let bytes = hello();
        assert!((0..bytes.len()).all(|length| classify(&bytes[..length]).is_none()));
        assert_eq!(
            classify(&bytes),
            Some(Preface::Tls(Hello { name: Some("a.test".into()), protocols: Vec::new() }))
        );
    }

    #[test]
    fn only_what_no_web_server_would_read_is_foreign() {
        let http = Preface::Http { is_version_2: false };
        for (bytes, preface) in [
            (&b"\r\n\r\nget / HTTP/1.1\r\n"[..], &http),
            (b"SSH-2.0-x / HTTP/1.1\r\n", &http),
            (b"SSH-2.0-x /admin\r\n", &Preface::Unknown),
            (b"GET /admin\r\n", &Preface::Unknown),
            (b"SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n", &Preface::Foreign),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", &Preface::Foreign),
        ] {
            assert_eq!(classify(bytes).as_ref(), Some(preface), "{}", bytes.escape_ascii());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stalls_in_its_hello_is_given_up() {
        let (mut ours, mut theirs) = tokio::io::duplex(1024);
        theirs.write_all(&hello()[..20]).await.unwrap();
        assert!(matches!(sniff(&mut ours, &mut Vec::new()).await.unwrap(), Preface::BadTls(_)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 500, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_hello_is_never_taken_for_another_protocol(at in 2usize..200, byte: u8) {
            let mut bytes = hello();
            bytes[at] = byte;
            prop_assert!(matches!(classify(&bytes), None | Some(Preface::Tls(_) | Preface::BadTls(_))));
        }
    }
}
