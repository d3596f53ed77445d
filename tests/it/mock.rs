//! A small HTTP server on loopback, for services that cannot run here.

use std::collections::HashMap;
use std::future::Future;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

pub(crate) struct Request {
    pub(crate) path: String,
    pub(crate) headers: HashMap<String, String>,
    pub(crate) body: String,
}

/// The handler returns the status with any further header lines, and the body.
pub(crate) async fn serve<F: Future<Output = (String, String)> + Send>(
    handler: impl Fn(Request) -> F + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let mut client = BufReader::new(client);
            // A client that tries TLS first must be turned away at once.
            if !client
                .fill_buf()
                .await
                .is_ok_and(|start| start.first().is_some_and(u8::is_ascii_uppercase))
            {
                continue;
            }
            let mut head = String::new();
            while client.read_line(&mut head).await.unwrap_or(0) > 2 {}
            let headers: HashMap<_, String> = head
                .lines()
                .filter_map(|line| line.split_once(": "))
                .map(|(name, value)| (name.to_lowercase(), value.into()))
                .collect();
            let mut body =
                vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
            let Some(path) = client.read_exact(&mut body).await.ok().and(head.split(' ').nth(1))
            else {
                continue;
            };
            let answering = handler(Request {
                path: path.into(),
                headers,
                body: String::from_utf8(body).unwrap(),
            });
            let (status, body) = answering.await;
            let response = format!(
                "HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{body}",
                body.len()
            );
            client.write_all(response.as_bytes()).await.ok();
        }
    });
    url
}
