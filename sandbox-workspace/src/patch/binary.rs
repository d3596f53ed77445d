//! git's encoding of a whole binary file: zlib, then lines of base 85.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::read::ZlibEncoder;

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const BYTES_PER_LINE: u64 = 52;

pub(super) fn literal(out: &mut impl Write, length: u64, content: impl Read) -> io::Result<()> {
    writeln!(out, "literal {length}")?;
    let mut compressed = io::BufReader::new(ZlibEncoder::new(content, Compression::fast()));
    let mut bytes = Vec::new();
    let mut line = Vec::new();
    while let count @ 1.. = compressed.by_ref().take(BYTES_PER_LINE).read_to_end(&mut bytes)? {
        // The line's length in bytes: A to Z for 1 to 26, then a to z.
        line.push(DIGITS[9 + count]);
        for group in bytes.chunks(4) {
            let value = (0..4)
                .fold(0, |value, index| value << 8 | u32::from(*group.get(index).unwrap_or(&0)));
            line.extend((0..5).rev().map(|place| DIGITS[(value / 85u32.pow(place) % 85) as usize]));
        }
        line.push(b'\n');
        out.write_all(&line)?;
        bytes.clear();
        line.clear();
    }
    writeln!(out)
}
