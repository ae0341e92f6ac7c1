//! Decompresses a reply's body in constant memory, so that it can be searched for secrets.

use std::io::Write as _;

use bytes::Bytes;
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderMap, TRANSFER_ENCODING};

use crate::request::Fault;

pub(crate) enum Decoder {
    Identity,
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Box<ZlibDecoder<Vec<u8>>>),
}

impl Decoder {
    pub(crate) fn choose(headers: &mut HeaderMap, should_decode: bool) -> Result<Self, Fault> {
        let codings = |name, plain: &str| -> Vec<String> {
            let values = headers
                .get_all(name)
                .iter()
                .map(|value| String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase());
            let joined = values.collect::<Vec<_>>().join(",");
            joined.split(',').map(str::trim).filter(|coding| !["", plain].contains(coding)).map(Into::into).collect()
        };
        let transfer = codings(TRANSFER_ENCODING, "chunked");
        let content = codings(CONTENT_ENCODING, "identity");
        if headers.contains_key(TRANSFER_ENCODING) {
            headers.remove(CONTENT_LENGTH);
        }
        let decoder = match content.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            _ if !transfer.is_empty() => None,
            _ if content.is_empty() || !should_decode => return Ok(Self::Identity),
            ["gzip" | "x-gzip"] => Some(Self::Gzip(Box::new(MultiGzDecoder::new(Vec::new())))),
            ["deflate"] => Some(Self::Deflate(Box::new(ZlibDecoder::new(Vec::new())))),
            _ => None,
        };
        headers.remove(CONTENT_ENCODING);
        headers.remove(CONTENT_LENGTH);
        decoder.ok_or_else(|| {
            Fault::Failed("the reply is in an encoding that was not asked for, and that agsh cannot look into".into())
        })
    }

    /// Decodes a prefix of `input` and advances past it. One call returns at most one buffer of output, however high
    /// the compression ratio.
    pub(crate) fn step(&mut self, input: &mut Bytes) -> std::io::Result<Bytes> {
        let (taken, output) = match self {
            Self::Identity => return Ok(std::mem::take(input)),
            Self::Gzip(decoder) => {
                let taken = decoder.write(input)?;
                decoder.flush()?;
                (taken, decoder.get_mut())
            }
            Self::Deflate(decoder) => {
                let taken = decoder.write(input)?;
                decoder.flush()?;
                (taken, decoder.get_mut())
            }
        };
        if taken == 0 && output.is_empty() {
            return Err(std::io::Error::other("it goes on past its end"));
        }
        *input = input.slice(taken..);
        Ok(std::mem::take(output).into())
    }

    pub(crate) fn finish(self) -> std::io::Result<Bytes> {
        match self {
            Self::Identity => Ok(Bytes::new()),
            Self::Gzip(decoder) => decoder.finish().map(Into::into),
            Self::Deflate(decoder) => decoder.finish().map(Into::into),
        }
    }
}
