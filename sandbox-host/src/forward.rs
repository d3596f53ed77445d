//! Carries connections from the host's loopback to a port in the sandbox.

use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::leaves::Dialer;
use cofferdam_runtime::{Error, ForwardedPort, Result};
use cofferdam_wire::{MAX_DATA, Request};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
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

async fn relay(spec: Spec, channel: Arc<Channel>, mut client: TcpStream, port: u16) {
    // Without this option, the connection is only slower.
    client.set_nodelay(true).ok();
    if carry(&spec, &channel, &mut client, port).await.is_err() {
        // The client must not take a stream that was cut off for a whole one.
        client.set_zero_linger().ok();
    }
}

async fn carry(
    spec: &Spec,
    channel: &Arc<Channel>,
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
    port: u16,
) -> Result<()> {
    let _in_use = spec.in_use()?;
    let purpose = Purpose("connect to", port.to_string().into());
    let (mut server, peer) = socket::split(channel.open(&Request::Dial(port), purpose)?);
    tokio::io::copy_bidirectional(client, &mut server).await.map_err(Error::other)?;
    peer.close().await;
    Ok(())
}

/// The facts about a sandbox may outlive it, so they do not hold its channel.
pub(crate) struct GuestDialer(pub(crate) Spec, pub(crate) Weak<Channel>);

impl Dialer for GuestDialer {
    fn dial(&self, port: u16) -> Result<DuplexStream> {
        let gone = || Error::Ended("it has been destroyed".into());
        let channel = self.1.upgrade().ok_or_else(gone)?;
        channel.check_running()?;
        let spec = self.0.clone();
        let (near, mut far) = tokio::io::duplex(MAX_DATA);
        // The caller learns of a failure by the end of its stream.
        tokio::spawn(async move { carry(&spec, &channel, &mut far, port).await.ok() });
        Ok(near)
    }
}
