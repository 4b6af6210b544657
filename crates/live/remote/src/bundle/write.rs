//! Writes a bundle that needs nothing outside its folder.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use coreglass_perf::export::{Copies, Exported, Loaded, stream};
use serde_json::json;

use super::{DESCRIPTION, conversion_of, identity_of};

/// Writes into a folder that exists.
pub fn export(trace: &Exported, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder.join("threads"))?;
    let (mut processes, mut copies) = (Vec::new(), Copies::default());
    let store = |place: &Path, bytes: &[u8]| {
        let path = folder.join("modules").join(place);
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, bytes))
    };
    for process in &trace.processes {
        let mut threads = Vec::new();
        for (thread, stretches) in &process.threads {
            let name = format!("threads/{}-{}.intelpt_trace", thread.tid, thread.id);
            let mut file = File::create(folder.join(&name))?;
            stream(&trace.image, stretches, |packets| file.write_all(packets))?;
            // LLDB passes over the name.
            threads.push(json!({"tid": thread.tid, "iptTrace": name, "name": thread.name}));
        }
        let module = |loaded: &Loaded| {
            let file = Path::new("modules").join(copies.place(loaded, store)?);
            let address = loaded.binary.extent().0.start.wrapping_add(loaded.bias);
            io::Result::Ok(
                json!({"systemPath": loaded.path, "file": file.to_string_lossy(), "loadAddress": format!("{address:#x}")}),
            )
        };
        let modules = process.files.iter().map(module).collect::<io::Result<Vec<_>>>()?;
        processes.push(json!({"pid": process.threads[0].0.pid, "triple": "x86_64-unknown-linux", "threads": threads, "modules": modules}));
    }
    let (family, model, stepping) = identity_of(&trace.processor);
    let description = json!({
        "type": "intel-pt",
        "cpuInfo": {"vendor": "GenuineIntel", "family": family, "model": model, "stepping": stepping},
        "processes": processes,
        "tscPerfZeroConversion": conversion_of(&trace.processor),
    });
    fs::write(folder.join(DESCRIPTION), format!("{description:#}\n"))
}
