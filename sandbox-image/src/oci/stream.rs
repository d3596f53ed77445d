//! The bytes of a layer: decompressed, hashed and counted.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;

use flate2::bufread::MultiGzDecoder;
use oci_spec::image::MediaType;
use sha2::{Digest, Sha256};

const PIECE: usize = 256 << 10;

/// The kind of a layer that starts with these bytes. What a manifest says of it is often wrong.
pub(crate) fn media_type(start: &[u8]) -> MediaType {
    match start {
        [0x1f, 0x8b, ..] => MediaType::ImageLayerGzip,
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            MediaType::ImageLayerZstd
        }
        _ => MediaType::ImageLayer,
    }
}

/// The plain bytes of a file that may be compressed with gzip or zstd.
pub fn decompress(file: File) -> io::Result<Box<dyn Read + Send>> {
    let mut source = BufReader::with_capacity(PIECE, file);
    Ok(match media_type(source.fill_buf()?) {
        MediaType::ImageLayerGzip => Box::new(MultiGzDecoder::new(source)),
        MediaType::ImageLayerZstd => Box::new(zstd::Decoder::with_buffer(source)?),
        _ => Box::new(source),
    })
}

/// Hashes what is written through it.
pub(crate) struct Hashing<W>(Sha256, pub(crate) W);

impl<W> Hashing<W> {
    pub(crate) fn new(inner: W) -> Self {
        Self(Sha256::new(), inner)
    }

    pub(crate) fn digest(&self) -> String {
        format!("sha256:{}", hex::encode(self.0.clone().finalize()))
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.1.write(data).inspect(|count| self.0.update(&data[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

/// Copies all of `source`, and returns its digest.
pub(crate) fn copy_hashed(source: impl Read, target: impl Write) -> io::Result<String> {
    let mut target = Hashing::new(target);
    io::copy(&mut BufReader::with_capacity(PIECE, source), &mut target)?;
    target.flush().map(|()| target.digest())
}

/// A layer's plain bytes. Another thread decompresses and hashes them, while this one writes files.
pub(super) struct LayerStream {
    pieces: Receiver<io::Result<Vec<u8>>>,
    current: io::Cursor<Vec<u8>>,
    producer: JoinHandle<String>,
}

impl LayerStream {
    pub(super) fn open(file: File) -> io::Result<Self> {
        let source = decompress(file)?;
        let (sender, pieces) = sync_channel(16);
        let producer = std::thread::Builder::new().spawn(move || produce(source, &sender))?;
        Ok(Self { pieces, current: Default::default(), producer })
    }

    /// The digest of all the bytes. Call it once they have been read to the end.
    pub(super) fn digest(self) -> io::Result<String> {
        drop(self.pieces);
        self.producer.join().map_err(|_| io::Error::other("decompressing it has failed"))
    }
}

fn produce(mut source: impl Read, pieces: &SyncSender<io::Result<Vec<u8>>>) -> String {
    let mut hasher = Hashing::new(io::sink());
    loop {
        let mut piece = Vec::with_capacity(PIECE);
        let read = source.by_ref().take(PIECE as u64).read_to_end(&mut piece);
        hasher.0.update(&piece);
        let is_last = !matches!(read, Ok(PIECE));
        if pieces.send(read.map(|_| piece)).is_err() || is_last {
            return hasher.digest();
        }
    }
}

impl Read for LayerStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.fill_buf()?.is_empty()
            && let Ok(piece) = self.pieces.recv()
        {
            self.current = io::Cursor::new(piece?);
        }
        self.current.read(buffer)
    }
}
