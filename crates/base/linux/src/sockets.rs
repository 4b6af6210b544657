//! Who is at the other end of a TCP connection within this machine.

use std::net::{IpAddr, SocketAddr};

use crate::procfs::Procfs;

impl Procfs {
    /// The user whose socket is connected from `client` to `server`, if a process still holds it.
    pub fn socket_owner(&self, client: SocketAddr, server: SocketAddr) -> Option<u32> {
        let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        let owner = |line: &str| {
            let fields = Vec::from_iter(line.split_whitespace());
            let [_, from, to, _, _, _, _, user, _, inode, ..] = fields[..] else { return None };
            // A socket that has been closed has no inode, and is listed as root's.
            (endpoint(from)? == plain(client) && endpoint(to)? == plain(server) && inode != "0")
                .then(|| user.parse().ok())?
        };
        ["net/tcp", "net/tcp6"].into_iter().find_map(|table| {
            std::fs::read_to_string(self.0.join(table)).ok()?.lines().find_map(owner)
        })
    }
}

/// `ADDRESS:PORT` in hexadecimal, where the address is printed as 32-bit words of this machine.
fn endpoint(text: &str) -> Option<(IpAddr, u16)> {
    let (address, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..address.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(bytes) {
        Ok(short) => IpAddr::from(short),
        Err(long) => IpAddr::from(<[u8; 16]>::try_from(long).ok()?),
    };
    Some((address.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_client_has_an_owner_until_it_closes_its_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let client = TcpStream::connect(server).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert_eq!(Procfs::default().socket_owner(peer, server), Some(crate::system::user_id()));
        drop(client);
        assert_eq!(Procfs::default().socket_owner(peer, server), None);
    }

    #[test]
    fn addresses_of_ipv6_are_read_and_mapped_ones_are_made_plain() {
        let of = |address: &str| Some((address.parse().unwrap(), 2345));
        assert_eq!(endpoint("00000000000000000000000001000000:0929"), of("::1"));
        assert_eq!(endpoint("0000000000000000FFFF00000100007F:0929"), of("127.0.0.1"));
    }
}
