//! Gives libFuzzer's inputs to [`fuzz::stored`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| fuzz::check(fuzz::stored, input));
