//! Chooses a way of sampling, and puts together the sources of a run.

use std::fs::File;

use coreglass_linux::procfs::Procfs;
use coreglass_linux::sysfs::Sysfs;
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{self, Event, Session, WaitMethod};
use coreglass_perf::convert::Timing;
use coreglass_recorder::preload::Preload;
use coreglass_recorder::{Listener, Outcome, Plan, Run, Source};

use crate::asking::Asking;
use crate::events::PerfCapture;
use crate::memory::{self, Controllers};
use crate::pipeline::{BATCH_INTERVAL_NS, Pipeline, Unwinder};
use crate::ptrace::PtraceCapture;
use crate::usage::Usage;
use crate::working_set::WorkingSet;
use crate::{Error, Method, Options, Target, enclaves};

/// The machine and the request, as the parts of a recorder need them.
pub struct Setting<'a> {
    pub options: &'a Options,
    pub target: Target,
    pub child_pid: Option<u32>,
    pub procfs: Procfs,
    pub sysfs: Sysfs,
    pub pipeline: Pipeline,
}

/// What a recording says of the way in which it is captured.
pub struct Setup {
    pub sources: Vec<event::Source>,
    pub wait_method: WaitMethod,
    /// Hardware reports the addresses of data.
    pub has_accesses: bool,
    /// Set if samples of time come from events that threads inherit.
    pub timing: Option<Timing>,
    /// Fallbacks and limits, which every report repeats.
    pub caveats: Vec<Caveat>,
}

/// Samples into `output`. See [`Run::record`].
pub fn record(
    options: &Options,
    output: File,
    listener: &mut dyn Listener,
) -> Result<Outcome, Error> {
    let mut preload = Preload::default();
    let heap = memory::prepare_heap(options, &mut preload);
    let pool = options.enclaves.map(|enclaves| enclaves.prepare(&mut preload)).transpose();
    let pool = pool.map_err(Error::while_trying("set up the enclave hook"))?;
    let &Options { delay_ns, duration_ns, .. } = options;
    let (mut asking, words) = match &options.target {
        Target::Command(words) if options.asks_runtimes => Asking::of(words).unzip(),
        _ => (None, None),
    };
    let target = words.map_or_else(|| options.target.clone(), Target::Command);
    let mut run =
        Run::new(&Plan { target, delay_ns, duration_ns }, &preload.variables(), output, listener)?;
    if let Some(asking) = &mut asking {
        asking.pids.extend(run.supervisor.child_pid());
        run.plan.target = options.target.clone();
    }
    run.outlasts_signals = true;
    let (pipeline, mut outlet) = Pipeline::new(run.recording.clone());
    let setting = &Setting {
        options,
        target: run.plan.target.clone(),
        child_pid: run.supervisor.child_pid(),
        procfs: run.procfs.clone(),
        sysfs: run.sysfs.clone(),
        pipeline,
    };
    let (capture, setup) = choose_capture(setting)?;
    let wait_method = if options.off_cpu { setup.wait_method } else { WaitMethod::NotMeasured };
    let (wait_method, look_interval_ns) = (wait_method.into(), BATCH_INTERVAL_NS);
    let mut opening = vec![Event::from(Session { wait_method, look_interval_ns, ..run.session() })];
    opening.extend(setup.sources.into_iter().map(Event::from));
    opening.extend(setup.caveats.into_iter().map(Event::from));
    opening.extend(asking.as_ref().map(|asking| asking.caveat().into()));
    (outlet.timing, outlet.asking) = (setup.timing, asking);
    outlet.heap = heap.map_err(|caveat| opening.push(caveat.into())).unwrap_or_default();
    outlet.places_objects = options.working_set_interval_ns.is_some();

    let mut sources = vec![capture, Box::new(Usage::new(setting))];
    if options.memory.is_some() {
        outlet.memory = Some(memory::follow(&setting.sysfs, setup.has_accesses, &mut opening));
        sources.extend(Controllers::start(&setting.sysfs).map(|all| Box::new(all) as _));
    }
    if let Some(interval_ns) = options.working_set_interval_ns {
        sources.push(Box::new(WorkingSet::new(interval_ns)));
    }
    if let Some((pool, enclaves)) = pool.zip(options.enclaves) {
        let (resetter, follower) = enclaves::follow(pool, enclaves.working_set);
        outlet.enclaves = Some(follower);
        sources.push(Box::new(resetter));
    }
    sources.push(Box::new(Unwinder::new(&setting.pipeline, outlet)));
    run.recording.write_all(opening);
    run.record(sources)
}

fn choose_capture<'a>(setting: &'a Setting) -> Result<(Box<dyn Source + 'a>, Setup), Error> {
    let method = setting.options.method;
    let mut fallback = None;
    if method != Method::Ptrace {
        match PerfCapture::open(setting) {
            Ok((capture, setup)) => return Ok((Box::new(capture), setup)),
            Err(Error::Blocked { obstacle, .. })
                if method == Method::Auto && setting.child_pid.is_some() =>
            {
                fallback = Some(obstacle);
            }
            Err(error) => return Err(error),
        }
    }
    let (capture, setup) = PtraceCapture::seize(setting, fallback)?;
    Ok((Box::new(capture), setup))
}
