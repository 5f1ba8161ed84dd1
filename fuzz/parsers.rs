#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    ringway::fuzzing::parse_anything(input);
});
