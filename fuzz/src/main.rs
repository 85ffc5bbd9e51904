//! Gives libFuzzer's inputs to the target that `TIGHTROPE_FUZZ_TARGET` names. Start it with `fuzz/run`.

#![no_main]

#[path = "../../tests/fuzz/mod.rs"]
mod targets;

use std::sync::LazyLock;

use targets::{TARGETS, Target};

static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
    // libFuzzer's hook ends the process at any panic, even one that is the documented refusal.
    let fatal = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !targets::einsum::is_refusal(panic.payload()) {
            fatal(panic);
        }
    }));
    let name = std::env::var("TIGHTROPE_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.0 == name).expect("there is no such target").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    CHOSEN(input);
});
