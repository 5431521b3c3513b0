#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| outernet::fuzzing::envelope(input));
