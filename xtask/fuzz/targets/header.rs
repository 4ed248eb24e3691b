//! Gives libFuzzer's inputs to [`fuzz::header`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| fuzz::check(fuzz::header, input));
