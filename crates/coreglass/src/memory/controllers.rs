//! The traffic of the memory controllers.

use std::io;

use coreglass_linux::sysfs::Sysfs;
use coreglass_memory::controllers::Counting;

/// What one controller has done, for the whole machine.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The kernel's name for it. Each socket has one of that name.
    pub name: String,
    /// The first NUMA node of its socket.
    pub node: Option<u32>,
    /// The 64-byte lines that it has read.
    pub reads: u64,
    /// Those that it has written.
    pub writes: u64,
}

/// All memory controllers, counting.
#[derive(Debug)]
pub struct Controllers {
    all: Vec<Counting>,
    nodes: Vec<(u32, Vec<u32>)>,
}

impl Controllers {
    /// It needs `CAP_PERFMON`, and fails with `NotFound` where the kernel lists none, as in a VM.
    pub fn start() -> io::Result<Self> {
        let sysfs = Sysfs::default();
        Ok(Self { all: Counting::start_all(&sysfs)?, nodes: sysfs.nodes() })
    }

    /// Each one's traffic since the start.
    pub fn read(&self) -> io::Result<Vec<Traffic>> {
        let traffic = |counting: &Counting| {
            let ([reads, writes], controller) = (counting.read()?, &counting.controller);
            let (name, node) = (controller.name.clone(), controller.node(&self.nodes));
            Ok(Traffic { name, node, reads, writes })
        };
        self.all.iter().map(traffic).collect()
    }
}
