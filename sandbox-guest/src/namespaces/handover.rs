//! Passes descriptors between the supervisor and its child. Each message also means "go on".

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use cofferdam_wire::Fault;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

use crate::error::{Context, Result, failure};

/// The kernel's limit for one message.
const SPACE: usize = rustix::cmsg_space!(ScmRights(253));

pub(super) struct Handover(OwnedFd);

pub(super) fn pair() -> Result<(Handover, Handover)> {
    let (first, second) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
            .bare()?;
    Ok((Handover(first), Handover(second)))
}

impl Handover {
    pub(super) fn send(&self, descriptors: &[OwnedFd]) -> Result<()> {
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !control.push(SendAncillaryMessage::ScmRights(&descriptors)) {
            return Err(failure(Fault::Other, "cannot show more than 250 host directories"));
        }
        sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
            .map(drop)
            .cannot("reach the guest")
    }

    /// Through a memory file, so that there is no limit on their length.
    pub(super) fn send_bytes(&self, bytes: &[u8]) -> Result<()> {
        let mut file = File::from(memfd_create(c"plan", MemfdFlags::CLOEXEC).bare()?);
        file.write_all(bytes).and_then(|()| file.rewind()).bare()?;
        self.send(&[file.into()])
    }

    pub(super) fn receive_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for file in self.receive()? {
            File::from(file).read_to_end(&mut bytes).bare()?;
        }
        Ok(bytes)
    }

    pub(super) fn receive(&self) -> Result<Vec<OwnedFd>> {
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut byte = [0];
        let buffers = &mut [IoSliceMut::new(&mut byte)];
        let received = recvmsg(&self.0, buffers, &mut control, RecvFlags::CMSG_CLOEXEC).bare()?;
        if received.bytes == 0 || received.flags.contains(rustix::net::ReturnFlags::CTRUNC) {
            return Err(failure(Fault::Other, "cannot receive descriptors from the supervisor"));
        }
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        Ok(descriptors)
    }
}
