//! Gives libFuzzer's inputs to [`fuzz::json`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| fuzz::check(fuzz::json, input));
