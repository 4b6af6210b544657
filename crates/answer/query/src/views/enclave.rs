//! What crossed enclaves' boundaries.

use anyhow::Result;
use coreglass_enclave_analysis::{EXPORTED, EnclaveKey};
use coreglass_model::table::Report;

use super::descriptor::{Key, View};
use crate::loaded::Keeps;
use crate::study::Study;

pub const VIEW: View = View {
    name: "enclave",
    about: "From record --enclave: ecalls and ocalls, by call, enclave, caller, thread, \
        wait, histogram, scatter, page or signal",
    needs_function: false,
    keys: &[
        Key::new("call", |study| answer(study, EnclaveKey::Call))
            .on_page("Enclave")
            .exported("enclave", &EXPORTED),
        Key::new("enclave", |study| answer(study, EnclaveKey::Enclave)),
        Key::new("caller", |study| answer(study, EnclaveKey::Caller)),
        Key::new("thread", |study| answer(study, EnclaveKey::Thread)),
        Key::new("wait", |study| answer(study, EnclaveKey::Wait)),
        Key::new("histogram", |study| answer(study, EnclaveKey::Histogram))
            .keeping(Keeps::ENCLAVE_POINTS),
        Key::new("scatter", |study| answer(study, EnclaveKey::Scatter))
            .keeping(Keeps::ENCLAVE_POINTS),
        Key::new("page", |study| answer(study, EnclaveKey::Page)),
        Key::new("signal", |study| answer(study, EnclaveKey::Signal)),
    ],
};

fn answer(study: &mut Study, key: EnclaveKey) -> Result<Report> {
    let crossed = study.enclaves()?;
    let shows_exits = matches!(key, EnclaveKey::Call | EnclaveKey::Enclave);
    let notes = if shows_exits { crossed.unmeasured() } else { Vec::new() };
    Ok(crossed.report(vec![crossed.table(key)?], notes))
}
