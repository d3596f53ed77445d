//! Passes a request on to a server that runs in the sandbox.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, Uri, Version, header};
use axum::response::Response;
use cofferdam_runtime::leaves;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;

use super::Live;
use crate::refusal::{Answer, Refusal};
use crate::route::authority;

pub(crate) async fn forward(live: &Live, port: u16, mut request: Request) -> Answer<Response> {
    // The SDKs know a closed port by these very words.
    let closed =
        |_| Refusal::new(StatusCode::BAD_GATEWAY, "The sandbox is running but port is not open");
    let stream = TokioIo::new(leaves::dial(&*live.sandbox, port).await?);
    let (mut sender, connection) = http1::handshake(stream).await.map_err(closed)?;
    tokio::spawn(connection.with_upgrades());

    if let Some(host) = authority(&request).and_then(|host| HeaderValue::from_str(host).ok()) {
        request.headers_mut().insert(header::HOST, host);
    }
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    let client = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(closed)?;

    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let (client, server) = tokio::try_join!(client, server).ok()?;
            // Either side learns of a failure by the end of its connection.
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
                .await
                .ok()
        });
    } else {
        // This is about the connection to the sandbox, and not the client's.
        response.headers_mut().remove(header::CONNECTION);
        *response.version_mut() = Version::HTTP_11;
    }
    Ok(response.map(Body::new))
}
