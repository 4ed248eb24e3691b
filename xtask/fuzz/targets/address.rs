//! Gives libFuzzer's inputs to [`fuzz::address`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| fuzz::check(fuzz::address, input));
