//! Passes descriptors between the supervisor and its child. Each message also means "go on".

use crate::descriptors;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};

use cofferdam_wire::Fault;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::error::{Context, Result, failure};

pub(super) struct Handover(OwnedFd);

pub(super) fn pair() -> Result<(Handover, Handover)> {
    let (first, second) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
            .bare()?;
    Ok((Handover(first), Handover(second)))
}

impl Handover {
    pub(super) fn send(&self, files: &[OwnedFd]) -> Result<()> {
        if files.len() > descriptors::MOST {
            return Err(failure(Fault::Other, "cannot show more than 250 host directories"));
        }
        let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
        descriptors::send(&self.0, &[0], &files).cannot("reach the guest")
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
        let received = descriptors::receive(&self.0, &mut [0], descriptors::MOST);
        Ok(received.cannot("receive descriptors from the supervisor")?.1)
    }
}
