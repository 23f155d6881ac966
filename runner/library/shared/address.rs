//! An IPv4 address, as it is on Linux.

pub const AF_INET: u16 = 2;
pub const LOOPBACK: [u8; 4] = [127, 0, 0, 1];

/// `sockaddr_in`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Address {
    pub family: u16,
    pub port: u16,
    pub host: [u8; 4],
    pub padding: [u8; 8],
}
