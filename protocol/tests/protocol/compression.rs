//! Compression, its cap, and the guess at when it is no use.
//!
//! With the feature `zstd` the C library reads that format, and without it a decoder in Rust does.
//! Both must pass every test here.

use std::io::Write;

use fastrand::Rng;
use rktmq_protocol::bytes::Bytes;
use rktmq_protocol::{Compression, DecodeError, Decompressor, StoredMessage};

use crate::decoders::{damage, within};
use crate::{assert_refused, random_bytes};

/// Each format that this build writes, with the bits that Java's consumer knows it by.
const FORMATS: &[(Compression, i32)] = &[
    (Compression::Zlib, 0x301),
    #[cfg(feature = "lz4")]
    (Compression::Lz4, 0x101),
    #[cfg(feature = "zstd")]
    (Compression::Zstd, 0x201),
];

const LZ4: i32 = 0x101;
const ZSTD: i32 = 0x201;
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// A body in each format that every build reads, with its flag. The libraries write the last two,
/// since this crate does so only with its features.
fn in_every_format(plain: &[u8]) -> [(Bytes, i32); 3] {
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    lz4.write_all(plain).unwrap();
    [
        (Compression::Zlib.compress(plain).unwrap(), 0x301),
        (lz4.finish().unwrap().into(), LZ4),
        (zstd_frame(plain, 1).into(), ZSTD),
    ]
}

/// A frame with a checksum and no stated size.
fn zstd_frame(plain: &[u8], level: i32) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), level).unwrap();
    encoder.include_checksum(true).unwrap();
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// A zstd frame with this header, whose blocks each repeat one byte 128 Ki times.
fn zstd_runs(header: &[u8], blocks: usize) -> Vec<u8> {
    let (run, last) = ([2, 0, 0x10, b'x'], [3, 0, 0x10, b'x']);
    [&ZSTD_MAGIC, header, &run.repeat(blocks - 1), &last].concat()
}

fn unzstd(body: &[u8], limit: usize) -> Result<Bytes, DecodeError> {
    Compression::decompress(ZSTD, &Bytes::copy_from_slice(body), limit)
}

fn json_rows(rng: &mut Rng, rows: usize) -> Vec<u8> {
    let row =
        |_| format!(r#"{{"id":"{:x}","cents":{},"state":"paid"}},"#, rng.u64(..), rng.u16(..));
    (0..rows).map(row).collect::<String>().into()
}

#[test]
fn bodies_round_trip_up_to_the_cap_and_never_grow() {
    let rng = &mut Rng::with_seed(1);
    let plain = json_rows(rng, 2000);
    for &(format, flag) in FORMATS {
        assert_eq!(format.sys_flag(), flag);
        let packed = format.compress(&plain).unwrap();
        assert!(Compression::decompress(flag, &packed, plain.len()).unwrap() == plain);
        assert_refused(Compression::decompress(flag, &packed, plain.len() - 1), "over");
        assert_eq!(format.compress(&random_bytes(rng, 8192)), None);
    }
}

#[test]
fn every_format_is_read_up_to_the_cap() {
    let plain = json_rows(&mut Rng::with_seed(5), 6000);
    let levels = [-5, 5, 12].map(|level| (zstd_frame(&plain, level).into(), ZSTD));
    for (packed, flag) in in_every_format(&plain).into_iter().chain(levels) {
        assert!(Compression::decompress(flag, &packed, plain.len()).unwrap() == plain);
        assert!(Compression::decompress(flag, &packed, usize::MAX).unwrap() == plain);
        assert_refused(Compression::decompress(flag, &packed, plain.len() - 1), "over");
    }
}

#[test]
fn a_zstd_body_is_all_of_its_frames() {
    let skippable = b"\x50\x2a\x4d\x18\x04\0\0\0note".to_vec();
    let sized = zstd::bulk::compress(b"two", 1).unwrap();
    let body = [zstd_frame(b"one ", 1), skippable.clone(), zstd_frame(b"", 1), sized].concat();
    assert_eq!(unzstd(&body, 7).unwrap(), "one two");
    assert_refused(unzstd(&body, 6), "over 6");
    for tail in [&b"junk and more"[..], &ZSTD_MAGIC, &skippable[..10]] {
        assert_refused(unzstd(&[&body, tail].concat(), 100), "cannot decompress");
    }
}

#[test]
fn what_follows_an_lz4_frame_is_not_dropped() {
    let [_, (frame, _), _] = in_every_format(&[7; 100]);
    assert_refused(Compression::decompress(LZ4, &frame.repeat(2).into(), 1000), "follow its frame");
}

#[test]
fn lz4_frames_are_read_and_checked_with_every_option() {
    use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
    let rng = &mut Rng::with_seed(4);
    // Several blocks, of which one is stored as it is.
    let plain = [json_rows(rng, 2000), (0..140_000).map(|_| rng.u8(..)).collect()].concat();
    for options in 0..32 {
        let has = |bit: u32| options & bit != 0;
        let info = FrameInfo::new()
            .block_mode(if has(1) { BlockMode::Linked } else { BlockMode::Independent })
            .block_size(if has(2) { BlockSize::Max4MB } else { BlockSize::Max64KB })
            .content_size(has(4).then_some(plain.len() as u64))
            .block_checksums(has(8))
            .content_checksum(has(16));
        let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
        encoder.write_all(&plain).unwrap();
        let frame = encoder.finish().unwrap();
        let flipped = |index: usize| {
            let mut frame = frame.clone();
            frame[index] ^= 1;
            Compression::decompress(LZ4, &frame.into(), 1 << 20)
        };
        assert_refused(flipped(6), "checksum");
        if has(8) || has(16) {
            assert_refused(flipped(frame.len() - 1000), "checksum");
        }
        assert_eq!(Compression::decompress(LZ4, &frame.into(), 1 << 20).unwrap(), plain);
    }
}

#[test]
fn a_body_that_fails_or_is_cut_off_leaves_nothing_to_the_next() {
    let plain = json_rows(&mut Rng::with_seed(5), 5000);
    for (packed, flag) in in_every_format(&plain) {
        for (bad, limit) in [(packed.slice(..packed.len() / 2), 1 << 20), (packed.clone(), 1000)] {
            assert!(Compression::decompress(flag, &bad, limit).is_err());
            assert_eq!(Compression::decompress(flag, &packed, 1 << 20).unwrap(), plain);
        }
    }
}

#[test]
fn a_zstd_frame_must_match_its_checksum_and_its_stated_size() {
    let mut frame = zstd_frame(b"paid", 1);
    *frame.last_mut().unwrap() ^= 1;
    assert_refused(unzstd(&frame, 100), "checksum");

    // A window of 1 MiB, and a size in four bytes.
    let stating = |size: u32| zstd_runs(&[&[0x80, 10 << 3], &size.to_le_bytes()[..]].concat(), 2);
    assert_eq!(unzstd(&stating(256 << 10), 1 << 20).unwrap().len(), 256 << 10);
    for size in [200 << 10, 300 << 10] {
        assert_refused(unzstd(&stating(size), 1 << 20), "cannot decompress");
    }
}

#[test]
fn a_zstd_frame_gets_no_memory_for_what_it_only_claims() {
    let (window_of_128_mib, window_of_2_tib) = ([0, 17 << 3], [0, 31 << 3]);
    let read = |body: Vec<u8>| within(2 << 20, || unzstd(&body, 256 << 10));
    assert_eq!(read(zstd_runs(&window_of_128_mib, 1).repeat(2)).unwrap().len(), 256 << 10);
    assert_refused(read(zstd_runs(&window_of_128_mib, 2000)), "over 262144");
    assert_refused(read(zstd_runs(&window_of_2_tib, 1)), "cannot decompress");
    for size in [100u64 << 20, 1 << 50] {
        let header = [&[0xe0], &size.to_le_bytes()[..]].concat();
        assert_refused(read(zstd_runs(&header, 1)), "cannot decompress");
    }
}

#[test]
fn a_zstd_frame_that_fails_late_counts_as_work() {
    let frame = zstd_runs(&[0, 17 << 3], 8);
    let mut message = StoredMessage::new("logs", frame[..frame.len() - 1].to_vec());
    message.sys_flag = ZSTD;
    let mut decompressor = Decompressor::new(4 << 20, 512 << 10);
    assert_refused(decompressor.decompress(message), "cannot decompress");
    assert!(decompressor.is_spent());
}

#[test]
fn the_flag_decides_the_format() {
    let packed = Compression::Zlib.compress(&[7; 100]).unwrap();
    // Clients from before the format bits mean zlib.
    assert_eq!(Compression::decompress(0x1, &packed, 100).unwrap(), [7; 100][..]);
    assert_eq!(Compression::decompress(0x300, &packed, 100).unwrap(), packed);
    assert_refused(Compression::decompress(0x401, &packed, 100), "0x400 is unknown");
}

#[test]
fn a_bomb_is_refused_without_being_unpacked() {
    for (bomb, flag) in in_every_format(&vec![0; 24 << 20]) {
        // LZ4 holds a block of up to 4 MiB, and its copy.
        assert_refused(within(9 << 20, || Compression::decompress(flag, &bomb, 4096)), "over 4096");
    }
}

#[test]
fn a_truncated_body_is_an_error_and_not_a_shorter_body() {
    let plain = json_rows(&mut Rng::with_seed(2), 20);
    for (packed, flag) in in_every_format(&plain) {
        for length in 0..packed.len() {
            let result = Compression::decompress(flag, &packed.slice(..length), 1 << 20);
            assert!(result.is_err(), "{flag:#x} took {length} of {} bytes", packed.len());
        }
    }
}

#[test]
fn damage_neither_panics_nor_passes_the_cap() {
    let rng = &mut Rng::with_seed(3);
    for (packed, flag) in in_every_format(&json_rows(rng, 20)) {
        for _ in 0..300 {
            let damaged = Bytes::from(damage(rng, &packed));
            let plain = within(13 << 20, || Compression::decompress(flag, &damaged, 2048));
            assert!(plain.unwrap_or_default().len() <= 2048);
            assert!(Compression::decompress(flag, &random_bytes(rng, 64).into(), 2048).is_err());
        }
    }
}

#[test]
fn only_random_and_compressed_bodies_look_futile() {
    let rng = &mut Rng::with_seed(4);
    let zlib = Compression::Zlib.compress(&json_rows(rng, 20_000)).unwrap();
    let chinese: String = (0..50_000).map(|_| rng.char('\u{4e00}'..='\u{9fa5}')).collect();
    let base64: String = (0..150_000).map(|_| rng.alphanumeric()).collect();
    let half_zeros = [random_bytes(rng, 64), vec![0; 64]].concat().repeat(1200);
    for (name, bytes, futile) in [
        ("random", random_bytes(rng, 150_000), true),
        ("zlib", zlib.to_vec(), true),
        ("JSON", json_rows(rng, 3000), false),
        ("English", "It was the best of times, it was the worst. ".repeat(3500).into(), false),
        ("Chinese", chinese.into(), false),
        ("base64", base64.into(), false),
        ("half zeros", half_zeros, false),
    ] {
        for length in [4096, 5000, 65_536, 131_073] {
            assert_eq!(Compression::looks_futile(&bytes[..length]), futile, "{length} of {name}");
        }
        assert!(!Compression::looks_futile(&bytes[..1023]), "too little of {name} to tell");
    }
}
