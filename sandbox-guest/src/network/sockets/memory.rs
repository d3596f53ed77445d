//! Copies the arguments of socket calls out of a caller's memory, and results into it.

use rustix::io::{Errno, Result};

use super::address::{Address, LONGEST};
use crate::seccomp::caller::{read_memory, write_memory};

/// All that follows is decided on this one copy, so the caller gains nothing by changing its own.
pub(crate) fn read_address(thread: i32, pointer: u64, length: u64) -> Result<Address> {
    let mut bytes = [0; LONGEST];
    let bytes = bytes.get_mut(..length as u32 as usize).ok_or(Errno::INVAL)?;
    read_memory(thread, pointer, bytes)?;
    Address::parse(bytes)
}

/// Writes as much of the address as there is room for, and its whole length, as the kernel does.
pub(super) fn write_address(
    thread: i32,
    pointer: u64,
    length_pointer: u64,
    address: &Address,
) -> Result<()> {
    let bytes = address.encode();
    let room = read_integer(thread, length_pointer)? as usize;
    write_memory(thread, pointer, &bytes[..room.min(bytes.len())])?;
    write_memory(thread, length_pointer, &(bytes.len() as u32).to_ne_bytes())
}

pub(super) fn read_integer(thread: i32, pointer: u64) -> Result<u32> {
    let mut bytes = [0; 4];
    read_memory(thread, pointer, &mut bytes)?;
    Ok(u32::from_ne_bytes(bytes))
}

pub(super) fn read_numbers(thread: i32, pointer: u64, count: usize) -> Result<Vec<u64>> {
    let mut bytes = vec![0; 8 * count];
    read_memory(thread, pointer, &mut bytes)?;
    Ok(bytes.as_chunks().0.iter().map(|number| u64::from_ne_bytes(*number)).collect())
}
