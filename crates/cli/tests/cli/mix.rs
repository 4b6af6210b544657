//! The instruction mix of loops whose instructions are known.

use serde_json::Value;

use crate::support::Lab;

const ARM: bool = cfg!(target_arch = "aarch64");

#[test]
fn one_divide_in_ten_instructions_holds_the_time() {
    let lab = Lab::with(&["loops"]);
    let mix =
        lab.record("--sampler timer -- ./loops divide 1000").report("--view mix --by mnemonic");
    let divide = if ARM { "fdiv" } else { "vdivpd" };
    mix.assert_within(divide, "time_share", 0.7..=1.0);
    mix.assert_within(divide, "share", 0.07..=0.13);
    mix.assert_within("add", "share", 0.47..=0.53);
    assert_eq!(mix.rows()[0]["instructions"], Value::Null);
    assert!(mix.method().contains("basic block") && mix.method().contains("instruction before"));
    assert!(lab.report("").names()[0].starts_with("Divides"));
}

#[test]
fn an_fma_loop_is_vector_code_under_every_grouping() {
    let lab = Lab::with(&["loops"]);
    lab.record("--sampler timer -- ./loops fma 500");
    let width = if ARM { "128-bit" } else { "256-bit" };
    for (key, name, share) in [
        ("class", format!("{width} vector").as_str(), 0.8),
        ("class", "branch", 0.1),
        ("width", width, 0.8),
        ("category", "multiply-add", 0.4),
        if ARM { ("extension", "NEON", 0.6) } else { ("extension", "FMA", 0.4) },
    ] {
        lab.report(&format!("--view mix --by {key}")).assert_within(
            name,
            "share",
            share - 0.03..=share + 0.03,
        );
    }
    let mix = lab.report("--view mix");
    for column in ["share", "time_share"] {
        assert!((mix.sum(|_| true, column) - 1.0).abs() < 1e-6);
    }
    assert!(!lab.report("").names().iter().any(|name| name.starts_with("Divides")));
}
