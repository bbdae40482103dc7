//! A sound component that is no plugin.

#![cfg(target_family = "wasm")]

wit_bindgen::generate!({ inline: "package example:greeter; world greeter { export greet: func() -> u32; }" });

struct Greeter;

export!(Greeter);

impl Guest for Greeter {
    fn greet() -> u32 {
        0
    }
}
