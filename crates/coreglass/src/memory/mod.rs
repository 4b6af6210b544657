//! Samples the loads and stores of a region of code, and counts the traffic of memory controllers.
//!
//! ```
//! # fn work() {}
//! let sampler = coreglass::memory::Options::new().start()?;
//! work();
//! let profile = sampler.stop()?;
//! for sample in &profile.samples {
//!     println!("{:#x} touched {:#x}: {:?}", sample.instruction, sample.address, sample.level);
//! }
//! println!("by {:?}; {} had no address", profile.method, profile.without_address);
//! # Ok::<(), std::io::Error>(())
//! ```

mod controllers;
mod sample;
mod sampler;

pub use controllers::{Controllers, Traffic};
pub use sample::{Level, Method, Profile, Sample};
pub use sampler::{Options, Sampler};
