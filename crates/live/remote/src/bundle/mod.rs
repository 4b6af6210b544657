//! LLDB's trace bundles: a folder with `trace.json`, buffers of packets, and the programs that ran.

mod read;
mod write;

use coreglass_model::event::Processor;
pub use read::{BundleError, import, may_be_description};
use serde_json::{Value, json};
pub use write::export;

/// The name of a bundle's description.
pub const DESCRIPTION: &str = "trace.json";

/// A number, or one that is written as text, in decimal or with `0x`.
pub(crate) fn number(value: &Value) -> Option<u64> {
    let Some(text) = value.as_str().map(|text| text.trim().to_ascii_lowercase()) else {
        return value.as_u64();
    };
    text.strip_prefix("0x").map_or(text.parse().ok(), |digits| u64::from_str_radix(digits, 16).ok())
}

/// The family, model and stepping. LLDB refuses a CPU that libipt does not know, so the translator
/// goes by Gemini Lake, whose only erratum needs packets that we never write.
pub(crate) fn identity_of(processor: &Processor) -> (u32, u32, u32) {
    if processor.family == 0 {
        (6, 0x7a, 0)
    } else {
        (processor.family, processor.model, processor.stepping)
    }
}

pub(crate) fn conversion_of(processor: &Processor) -> Value {
    json!({"timeMult": processor.time_multiplier, "timeShift": processor.time_shift, "timeZero": processor.time_zero.to_string()})
}
