//! Reading and writing another process's memory.

/// Up to `length` bytes from `address` in the process of thread `tid`.
///
/// It stops at the first page that cannot be read, and gives nothing if the process is gone or
/// may not be inspected.
pub fn read(tid: u32, address: u64, length: usize) -> Vec<u8> {
    read_ranges(tid, &[(address, length)])
}

/// The same for each address and length in turn, as far as one system call takes them.
pub fn read_ranges(tid: u32, ranges: &[(u64, usize)]) -> Vec<u8> {
    let range =
        |&(address, iov_len): &(u64, usize)| libc::iovec { iov_base: address as *mut _, iov_len };
    let remote = Vec::from_iter(ranges.iter().take(libc::UIO_MAXIOV as usize).map(range));
    let length = remote.iter().map(|range| range.iov_len).sum();
    let mut bytes = Vec::<u8>::with_capacity(length);
    let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: length };
    // SAFETY: the kernel writes at most `length` bytes, which is the vector's capacity, and says
    // how many; the remote addresses are never dereferenced here.
    unsafe {
        let copied = libc::process_vm_readv(
            tid as i32,
            &raw const local,
            1,
            remote.as_ptr(),
            remote.len() as _,
            0,
        );
        bytes.set_len(usize::try_from(copied).unwrap_or(0));
    }
    bytes.shrink_to_fit();
    bytes
}

/// Writes `bytes` where the process of thread `tid` itself may write, and gives whether it could.
pub fn write(tid: u32, address: u64, bytes: &[u8]) -> bool {
    let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
    // SAFETY: the kernel only reads `bytes`; the remote address is never dereferenced here.
    let copied = unsafe {
        libc::process_vm_writev(tid as i32, &raw const local, 1, &raw const remote, 1, 0)
    };
    copied == bytes.len() as isize
}

/// A copy of the vDSO, which is the same in every 64-bit process of this machine.
pub fn own_vdso() -> Option<Vec<u8>> {
    let maps = crate::procfs::Procfs::default().maps(std::process::id()).ok()?;
    let vdso = maps.into_iter().find(|mapping| mapping.path.as_os_str() == "[vdso]")?;
    let length = (vdso.end - vdso.start) as usize;
    // SAFETY: the kernel keeps the vDSO mapped, readable and unchanged for our whole life.
    Some(unsafe { std::slice::from_raw_parts(vdso.start as *const u8, length) }.to_vec())
}

/// The NUMA node of the page at `address`, if it is in memory and the process may be inspected.
pub fn node_of(tid: u32, address: u64) -> Option<u32> {
    let mut status = -1i32;
    let no_nodes = std::ptr::null::<i32>();
    // SAFETY: with no nodes to move to, the call reads one address and writes one status.
    let result = unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            tid,
            1usize,
            &raw const address,
            no_nodes,
            &raw mut status,
            0,
        )
    };
    u32::try_from(status).ok().filter(|_| result == 0)
}
