//! Enclaves, on a stand-in for Intel's runtime. `testkit/programs/enclave/script.h` has the language
//! in which each test says what its program does.

mod advice;
mod calls;
mod exports;
mod faults;
mod hardware;
mod sgx_perf;
mod working_set;

use coreglass_testkit::checker;

use crate::support::{Lab, Report};

/// 1,650 ecalls and 600 ocalls, nested four deep.
const KNOWN: &str = "C 1000*a 100*b(5*x) 50*u(y(c p(x))) 400*c";

fn lab() -> Result<Lab, String> {
    let lab = Lab::with(&[]);
    coreglass_testkit::enclave::build(&lab, &checker("sgx/include")?);
    Ok(lab)
}

impl Lab {
    #[track_caller]
    fn play(&self, script: &str) -> &Self {
        self.record(&format!("--enclave ./app '{script}'"))
    }
}

impl Report {
    /// Some columns of each row, as one text, in order.
    fn lines(&self, columns: &[&str]) -> Vec<String> {
        let cell = |value: &serde_json::Value| {
            value.as_str().map_or_else(|| value.to_string(), String::from)
        };
        let line = |row: &serde_json::Value| {
            Vec::from_iter(columns.iter().map(|key| cell(row.get(key).unwrap()))).join(" ")
        };
        let mut lines = Vec::from_iter(self.rows().iter().map(line));
        lines.sort();
        lines
    }
}

#[track_caller]
fn assert_known(report: &Report) {
    assert_eq!(
        report.lines(&["name", "calls"]),
        [
            "ecall_a 1000",
            "ecall_b 100",
            "ecall_c 450",
            "ecall_private 50",
            "ecall_unchecked 50",
            "ocall_x 550",
            "ocall_y 50"
        ]
    );
}
