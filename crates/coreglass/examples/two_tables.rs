//! Reads a small table and a large one equally often, and asks which of them the sampled accesses were to.

use std::hint::black_box;

/// Adds up words from all over the table, in an order that no prefetcher follows.
fn gather(table: &[u64], reads: u64) -> u64 {
    let place =
        |read: u64| (read.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize & (table.len() - 1);
    (0..reads).map(|read| table[place(read)]).sum()
}

fn main() -> std::io::Result<()> {
    let tables = [("small", 1 << 10), ("large", 1 << 24)]
        .map(|(name, words)| (name, Vec::from_iter(0..words)));

    let sampler = coreglass::memory::Options::new().start()?;
    for (_, table) in &tables {
        black_box(gather(table, 100_000_000));
    }
    let profile = sampler.stop()?;

    for (name, table) in &tables {
        let range = table.as_ptr_range();
        let range = range.start as u64..range.end as u64;
        let samples = profile.samples.iter().filter(|sample| range.contains(&sample.address));
        println!("{name}: {} samples", samples.count());
    }
    println!("{} had no address; by {:?}", profile.without_address, profile.method);
    Ok(())
}
