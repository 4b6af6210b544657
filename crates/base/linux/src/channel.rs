//! Whole messages between two processes, each with a descriptor if need be.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

/// One end. Any number of threads may send on it.
pub struct Channel(OwnedFd);

/// What [`Channel::receive`] has found.
pub enum Received<'a> {
    /// A message, and the descriptor that came with it.
    Message(&'a [u8], Option<OwnedFd>),
    /// Nothing so far.
    Nothing,
    /// The other end is closed, and all that it sent has been read.
    Closed,
}

impl Channel {
    /// No message may be longer.
    pub const LONGEST: usize = 128 << 10;

    /// Both ends. Programs that we start inherit neither.
    pub fn pair() -> io::Result<(Self, Self)> {
        let ends =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(ends.0), Self(ends.1)))
    }

    /// Unless it `may_wait` for room, it fails with [`io::ErrorKind::WouldBlock`].
    pub fn send(&self, message: &[u8], with: Option<BorrowedFd>, may_wait: bool) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if with.is_some() {
            control.push(SendAncillaryMessage::ScmRights(with.as_slice()));
        }
        let waiting = if may_wait { SendFlags::empty() } else { SendFlags::DONTWAIT };
        let flags = SendFlags::NOSIGNAL | waiting;
        retry_on_intr(|| sendmsg(&self.0, &[IoSlice::new(message)], &mut control, flags))?;
        Ok(())
    }

    /// Takes the next message into `buffer`.
    pub fn receive<'a>(&self, buffer: &'a mut [u8], may_wait: bool) -> Received<'a> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let waiting = if may_wait { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
        let flags = RecvFlags::CMSG_CLOEXEC | waiting;
        let length = loop {
            match recvmsg(&self.0, &mut [IoSliceMut::new(buffer)], &mut control, flags) {
                Ok(message) if message.bytes > 0 => break message.bytes,
                // A reset only says that the other end left messages of ours unread.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                Err(Errno::AGAIN) => return Received::Nothing,
                _ => return Received::Closed,
            }
        };
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Received::Message(&buffer[..length], descriptor)
    }

    /// Closes it for the other end, even if other threads or processes still hold this one.
    pub fn hang_up(&self) {
        // It fails only if the other end is gone already.
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Write);
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
