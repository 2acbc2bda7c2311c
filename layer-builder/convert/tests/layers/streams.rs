//! Compression, hashes, and the failures of the reader and the writer.

use std::io::{self, Read};

use lamina_convert::{Error, Limits, convert, convert_expecting};
use sha2::{Digest, Sha256};

use crate::support::*;

/// Larger than a buffer, and with bytes after its end marker.
fn plain() -> Vec<u8> {
    [tar([file("a", noise(1, 700_000)), file("b", "2")]), b"trailer".to_vec()].concat()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

#[test]
fn every_encoding_gives_one_blob_and_whole_hashes() {
    let plain = plain();
    let (start, rest) = plain.split_at(1024);
    let skippable = b"\x50\x2a\x4d\x18\x02\0\0\0hi".to_vec();
    let expected = Blob::of(&plain);
    for layer in [
        plain.clone(),
        gzip(&plain),
        [gzip(start), gzip(&[]), gzip(rest)].concat(),
        [gzip(&plain), vec![0; 300_000]].concat(),
        zstd(&plain),
        [skippable.clone(), zstd(start), zstd(rest), skippable].concat(),
    ] {
        let Blob { bytes, converted } = Blob::of(&layer);
        assert!(bytes == expected.bytes);
        assert_eq!(converted.digest, *Sha256::digest(&layer));
        assert_eq!(converted.diff_id, *Sha256::digest(&plain));
        assert_eq!((converted.size, converted.entries), (layer.len() as u64, 2));
    }
}

#[test]
fn damaged_layers_are_malformed() {
    let (gzip, zstd) = (gzip(&plain()), zstd(&plain()));
    let mut bad_crc = gzip.clone();
    bad_crc[gzip.len() - 6] ^= 1;
    for (layer, expected) in [
        (&plain()[..100], "cut short"),
        (&plain()[..600], r#"cut short, at "a""#),
        (&tar([file("f", "").pax("uid", "1")])[..1024], "cut short"),
        (&gzip[..5], "cut short"),
        (&gzip[..gzip.len() / 2], "cut short"),
        (&gzip[..gzip.len() - 1], "cut short"),
        (&zstd[..zstd.len() - 1], "cut short"),
        (&bad_crc, "cannot decompress"),
        (&[&gzip[..], b"not another member"].concat(), "cannot decompress"),
        (b"\xfd7zXZ\0", "xz"),
        (b"BZh91AY&SY", "bzip2"),
        (&noise(1, 2000), "not a tar"),
    ] {
        let error = Blob::try_of(layer, &Limits::default()).err().expect(expected);
        assert!(matches!(&error, Error::Malformed(why) if why.contains(expected)), "{error}");
    }
}

#[test]
fn damage_in_transit_is_told_from_a_bad_layer() {
    let convert = |digest: &[u8], layer: &mut (dyn Read + Send)| {
        convert_expecting(&Sha256::digest(digest).into(), layer, io::sink(), &Limits::default())
    };
    // More than the pipes hold, so that the conversion fails before the input has ended.
    let layer = tar([file("f", vec![1; 10 << 20])]);
    assert!(convert(&layer, &mut &layer[..]).is_ok());
    for offset in [0, 600] {
        let mut damaged = layer.clone();
        damaged[offset] ^= 1;
        let result = convert(&layer, &mut &damaged[..]);
        let digest = Sha256::digest(&damaged);
        assert!(matches!(result, Err(Error::WrongDigest { actual }) if actual == *digest));
    }
    let junk = &layer[1..];
    assert!(matches!(convert(junk, &mut &junk[..]), Err(Error::Malformed(_))));
    assert!(matches!(convert(&layer, &mut junk.chain(Broken)), Err(Error::Malformed(_))));
}

#[derive(Debug, thiserror::Error)]
#[error("the caller's own error")]
struct CallersError;

struct Broken;

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        // The kind that a decoder gives for a cut stream.
        Err(io::Error::new(io::ErrorKind::UnexpectedEof, CallersError))
    }
}

#[test]
fn a_read_error_comes_back_intact_even_at_the_very_end() {
    for layer in [plain(), gzip(&plain()), zstd(&plain())] {
        for len in [0, 300_000, layer.len()] {
            match convert(layer[..len].chain(Broken), io::sink(), &Limits::default()) {
                Err(Error::Read(error)) => assert!(error.downcast::<CallersError>().is_ok()),
                other => panic!("after {len} bytes: {:?}", other.err()),
            }
        }
    }
}

#[test]
fn a_write_error_stops_an_endless_layer() {
    let header = file("f", "").with(|header| header.set_size(100 << 30)).bytes();
    let result = convert(header.chain(io::repeat(1)), &mut [0; 10][..], &Limits::default());
    assert!(matches!(result, Err(Error::Write(e)) if e.kind() == io::ErrorKind::WriteZero));
}
