//! Writes the perf.data that hardware which we lack would give, for coreglass and perf to read.

/// The process of every sample. Its threads are this and the next id.
pub const PID: u64 = 700;
/// Its code, which is of no file here.
pub const CODE: u64 = 0x40_0000;
/// Its `[heap]`, of a megabyte.
pub const HEAP: u64 = 0x100_0000;
/// The size of a block of physical memory. The first is on node 0 and the second on node 1.
pub const BLOCK: u64 = 1 << 27;

const ATTR_SIZE: u64 = 128;
const HEADER_SIZE: u64 = 104;
/// IP, TID, TIME, ADDR, CPU, PERIOD, DATA_SRC, IDENTIFIER, PHYS_ADDR and WEIGHT_STRUCT.
const SAMPLE_TYPE: u64 = 0x109_818f;
/// MMAP, COMM, MMAP_DATA, SAMPLE_ID_ALL and MMAP2.
const FLAGS: u64 = 0x86_0300;
const PRECISE: u64 = 2 << 15;
const USER: u64 = 2;

/// One sample of a load or a store. Thread 0 runs on CPU 0 and node 0, and thread 1 on the others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Access {
    /// The index of its event.
    pub event: u64,
    /// 0 or 1.
    pub thread: u64,
    /// The data's address.
    pub address: u64,
    /// And its physical one.
    pub physical: u64,
    /// In cycles.
    pub latency: u64,
    /// The kernel's `perf_mem_data_src`.
    pub source: u64,
    /// How many events it stands for, if more than one.
    pub period: u64,
}

/// A file that is being put together.
pub struct PerfData {
    arch: &'static str,
    cpu_id: &'static str,
    /// Each one's name, type and config.
    events: Vec<(&'static str, u64, u64)>,
    records: Vec<u8>,
    time_ns: u64,
    nodes: usize,
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn halves(halves: &[usize]) -> Vec<u8> {
    halves.iter().flat_map(|&half| (half as u32).to_le_bytes()).collect()
}

fn padded(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize((text.len() + 1).next_multiple_of(8), 0);
    bytes
}

fn string(text: &str) -> Vec<u8> {
    [halves(&[padded(text).len()]), padded(text)].concat()
}

fn task(thread: u64) -> u64 {
    (PID + thread) << 32 | PID
}

impl PerfData {
    /// With its two threads, its code and its heap.
    pub fn new(
        arch: &'static str,
        cpu_id: &'static str,
        events: &[(&'static str, u64, u64)],
    ) -> Self {
        let mut file = Self {
            arch,
            cpu_id,
            events: events.into(),
            records: Vec::new(),
            time_ns: 1000,
            nodes: 2,
        };
        for (thread, name) in (0..).zip(["first", "second"]) {
            file.note(3, 0, thread, &[words(&[task(thread)]), padded(name)].concat());
        }
        file.map(CODE, 5, USER, "/nowhere");
        file.map_data("[heap]");
        file
    }

    /// Puts both CPUs and all memory on one node.
    pub fn with_one_node(self) -> Self {
        Self { nodes: 1, ..self }
    }

    fn map(&mut self, start: u64, protection: u64, flags: u64, path: &str) {
        let fields = words(&[task(0), start, 1 << 20, 0, 0, 0, 0, 2 << 32 | protection]);
        self.note(10, flags, 0, &[fields, padded(path)].concat());
    }

    /// Maps something at [`HEAP`].
    pub fn map_data(&mut self, path: &str) {
        self.map(HEAP, 3, USER | 1 << 13, path);
    }

    /// Lets 10 us pass, after which perf has read every buffer once more.
    pub fn end_round(&mut self) {
        self.time_ns += 10_000;
        self.record(68, 0, &[]);
    }

    fn record(&mut self, kind: u64, flags: u64, body: &[u8]) {
        self.records.extend(words(&[kind | flags << 32 | (8 + body.len() as u64) << 48]));
        self.records.extend(body);
    }

    /// A record of the kernel's that is no sample.
    fn note(&mut self, kind: u64, flags: u64, thread: u64, body: &[u8]) {
        self.time_ns += 1;
        self.record(
            kind,
            flags,
            &[body, &words(&[task(thread), self.time_ns, thread, 1])].concat(),
        );
    }

    /// Adds a sample. The instruction is 16 bytes further for thread 1.
    pub fn sample(&mut self, access: Access) {
        let Access { event, thread, address, physical, latency, source, period } = access;
        self.time_ns += 1000;
        // The instruction's own latency, which must not be taken for the access's.
        let weight = 777 << 32 | latency;
        let start = [event + 1, CODE + 16 * thread, task(thread), self.time_ns, address, thread];
        self.record(
            9,
            USER | 1 << 14,
            &[words(&start), words(&[period.max(1), weight, source, physical])].concat(),
        );
    }

    /// Says that the first event is SPE's. Newer versions of perf list each CPU's `MIDR_EL1`.
    pub fn announce_spe(&mut self, cpu_ids: &[u64]) {
        let kind = self.events[0].1;
        let cpus = (0..)
            .zip(cpu_ids)
            .flat_map(|(cpu, &id)| [0x1010_1010_1010_1010, cpu, 3, id, kind, 256]);
        let info = match cpu_ids.len() as u64 {
            0 => vec![4, kind, 1],
            count => [4, 2, 4, kind, count].into_iter().chain(cpus).collect(),
        };
        self.record(79, 0, &words(&[0, 1, 0]));
        self.record(70, 0, &words(&info));
    }

    /// Adds the SPE packets of CPU 0, on which thread 0 runs. A tick is a nanosecond.
    pub fn spe(&mut self, packets: &[u8]) {
        let mut packets = packets.to_vec();
        packets.resize(packets.len().next_multiple_of(8), 0);
        let size = packets.len() as u64;
        self.note(12, 0, 0, &words(&[task(0)]));
        self.note(11, 0, 0, &words(&[0, size, 0]));
        self.record(71, 0, &words(&[size, 0, 0, (PID << 32), 0]));
        self.records.extend(packets);
    }

    fn attr(&(name, kind, config): &(&str, u64, u64)) -> Vec<u8> {
        let flags = FLAGS | if name.ends_with("/P") { PRECISE } else { 0 };
        let mut attr = words(&[ATTR_SIZE << 32 | kind, config, 1, SAMPLE_TYPE, 0, flags]);
        attr.resize(ATTR_SIZE as usize, 0);
        attr
    }

    /// By number, in order.
    fn features(&self) -> [(u32, Vec<u8>); 6] {
        let described = (1..).zip(&self.events).flat_map(|(id, event)| {
            [Self::attr(event), halves(&[1]), string(event.0), words(&[id])].concat()
        });
        let names = [halves(&[self.events.len(), ATTR_SIZE as usize]), described.collect()];
        let cpus = if self.nodes == 1 { &["0-1"][..] } else { &["0", "1"] };
        let nodes = (0..)
            .zip(cpus)
            .flat_map(|(id, cpus)| [halves(&[id]), words(&[1 << 20, 0]), string(cpus)].concat());
        [
            (6, string(self.arch)),
            (7, halves(&[2, 2])),
            (9, string(self.cpu_id)),
            (12, names.concat()),
            (14, [halves(&[self.nodes]), nodes.collect()].concat()),
            (22, words(&[1, BLOCK, 2, 0, 2, 2, 0b01, 1, 2, 2, 0b10])),
        ]
    }

    /// The file: its header, the events' ids, the events, the records and the features.
    pub fn bytes(&self) -> Vec<u8> {
        let (count, features) = (self.events.len() as u64, self.features());
        let (attrs_at, attrs_size) = (HEADER_SIZE + 8 * count, (ATTR_SIZE + 16) * count);
        let (data_at, data_size) = (attrs_at + attrs_size, self.records.len() as u64);
        let present = features.iter().map(|(number, _)| 1 << number).sum();
        let mut file = b"PERFILE2".to_vec();
        file.extend(words(&[
            HEADER_SIZE,
            ATTR_SIZE + 16,
            attrs_at,
            attrs_size,
            data_at,
            data_size,
        ]));
        file.extend(words(&[0, 0, present, 0, 0, 0]));
        file.extend(words(&Vec::from_iter(1..=count)));
        for (index, event) in (0..).zip(&self.events) {
            file.extend([Self::attr(event), words(&[HEADER_SIZE + 8 * index, 8])].concat());
        }
        file.extend(&self.records);
        let mut offset = (file.len() + 16 * features.len()) as u64;
        for (_, body) in &features {
            file.extend(words(&[offset, body.len() as u64]));
            offset += body.len() as u64;
        }
        file.extend(features.into_iter().flat_map(|(_, body)| body));
        file
    }
}
