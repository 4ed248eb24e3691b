//! Gives libFuzzer's inputs to [`fuzz::frame`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| fuzz::check(fuzz::frame, input));
