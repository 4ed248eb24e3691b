//! Compression, its cap, and the guess at when it is no use.

use fastrand::Rng;
use rktmq_protocol::Compression;
use rktmq_protocol::bytes::Bytes;

use crate::decoders::{damage, within};
use crate::{assert_refused, random_bytes};

/// Each format with the bits that Java's consumer knows it by.
const FORMATS: &[(Compression, i32)] = &[
    (Compression::Zlib, 0x301),
    #[cfg(feature = "lz4")]
    (Compression::Lz4, 0x101),
    #[cfg(feature = "zstd")]
    (Compression::Zstd, 0x201),
];

/// Shows as ignored when the other tests here cover zlib alone. This crate does not turn its own
/// features on for tests, as the error for a missing one is tested too.
#[test]
#[cfg_attr(
    not(all(feature = "lz4", feature = "zstd")),
    ignore = "LZ4 and zstd are tested only with --all-features"
)]
fn every_format_is_tested() {
    assert_eq!(FORMATS.len(), 3);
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
fn the_flag_decides_the_format() {
    let packed = Compression::Zlib.compress(&[7; 100]).unwrap();
    // Clients from before the format bits mean zlib.
    assert_eq!(Compression::decompress(0x1, &packed, 100).unwrap(), [7; 100][..]);
    assert_eq!(Compression::decompress(0x300, &packed, 100).unwrap(), packed);
    assert_refused(Compression::decompress(0x401, &packed, 100), "0x400 is unknown");
}

#[test]
fn a_bomb_is_refused_without_being_unpacked() {
    for &(format, flag) in FORMATS {
        let bomb = format.compress(&vec![0; 24 << 20]).unwrap();
        // LZ4 holds two blocks of up to 4 MiB.
        assert_refused(within(9 << 20, || Compression::decompress(flag, &bomb, 4096)), "over 4096");
    }
}

#[test]
fn a_truncated_body_is_an_error_and_not_a_shorter_body() {
    let plain = json_rows(&mut Rng::with_seed(2), 20);
    for &(format, flag) in FORMATS {
        let packed = format.compress(&plain).unwrap();
        for length in 0..packed.len() {
            let result = Compression::decompress(flag, &packed.slice(..length), 1 << 20);
            assert!(result.is_err(), "{format:?} took {length} of {} bytes", packed.len());
        }
    }
}

#[test]
fn damage_neither_panics_nor_passes_the_cap() {
    let rng = &mut Rng::with_seed(3);
    for &(format, flag) in FORMATS {
        let packed = format.compress(&json_rows(rng, 20)).unwrap();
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
