//! Gives each pipe a thread, which runs it, polls it, and tries it again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use pagewake::{Standby, Store};
use pagewake_etl_core::error::{Error, ErrorKind, Result, Within, catch_panic};
use parking_lot::Mutex;

use super::check::{check_pipes, dependencies};
use super::context::{Context, PipeRun};
use super::readers::MAX_READERS;
use super::stream::{self, Stream};
use super::table_sync::Connections;
use super::{follow, messages, tap};
use crate::job::file::Job;
use crate::job::spec::{Pipe, SinkKind, Source};
use crate::options::RunOptions;
use crate::pool::{System, SystemSpec, join, off_runtime};
use crate::progress::Report;
use crate::state::pipes;
use crate::store::{StoreDriver, StoreReader};

/// A pipe that does not poll gives up on a lost connection after this many retries, about 25 s.
const MAX_RETRIES: usize = 7;
const FIRST_DELAY: Duration = Duration::from_millis(200);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// An idle poll is noted in the store no more often than this, so that the log hardly grows.
const NOTE_IDLE_EVERY: Duration = Duration::from_secs(60);

/// Each pipe's readers, its sink and its status never have to wait.
fn store_connections(job: &Job) -> u32 {
    (job.pipes.len() * (MAX_READERS + 2)) as u32
}

fn new_context<'a>(job: &'a Job, own: Option<SystemSpec>, options: &'a RunOptions) -> Context<'a> {
    let systems = job.systems.iter().cloned().chain(own);
    Context {
        job,
        options,
        store: None,
        systems: systems
            .map(|spec| (spec.name.clone(), System::open(spec)))
            .collect(),
        store_for_statements: None,
        shared: Vec::new(),
        halted: AtomicBool::new(false),
        counts: Mutex::default(),
        full_request: options.full.then(|| fastrand::i64(..)),
        next_counts: Mutex::default(),
        warned: Mutex::default(),
    }
}

fn with_context<T: Send>(
    job: &Job,
    store: Option<&Store>,
    options: &RunOptions,
    work: impl FnOnce(&Context<'_>) -> Result<T> + Send,
) -> Result<T> {
    let connections = store_connections(job);
    let is_statement = |pipe: &Pipe| matches!(pipe.sink.kind, SinkKind::Statement(_));
    let has_statements = job.pipes.iter().any(is_statement);
    off_runtime(|| {
        catch_panic(|| {
            let own = store.map(|store| StoreDriver::for_copies(store, connections));
            let mut context = Context {
                store,
                store_for_statements: store
                    .filter(|_| has_statements)
                    .map(|store| System::open(StoreDriver::for_statements(store, connections))),
                ..new_context(job, own, options)
            };
            outlast_outage(job, options, || check_pipes(&mut context))?;
            work(&context)
        })
    })
}

/// Does `work` in a context whose store can only be read.
pub(super) fn with_reader<T: Send>(
    job: &Job,
    store: Option<&Standby>,
    options: &RunOptions,
    work: impl FnOnce(&mut Context<'_>) -> Result<T> + Send,
) -> Result<T> {
    off_runtime(|| {
        let own = StoreReader::system(store, store_connections(job))?;
        catch_panic(|| work(&mut new_context(job, Some(own), options)))
    })
}

/// Whether the run lasts until it is stopped. Such a run waits for the store's log to come back.
fn polls(job: &Job, options: &RunOptions) -> bool {
    job.pipes
        .iter()
        .any(|pipe| interval(pipe, options).is_some())
}

/// The time between a pipe's runs, unless it runs once.
fn interval(pipe: &Pipe, options: &RunOptions) -> Option<Duration> {
    let is_endless = pipe.follows() || matches!(pipe.source, Source::Messages(_));
    let follows = is_endless.then_some(Duration::ZERO);
    follows.or(pipe.poll_interval).filter(|_| !options.once)
}

fn backoff() -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(FIRST_DELAY)
        .with_max_delay(LONGEST_DELAY)
        .without_max_times()
}

/// In a polling job, repeats `work` until the store works again or the job is stopped.
fn outlast_outage<T>(
    job: &Job,
    options: &RunOptions,
    mut work: impl FnMut() -> Result<T>,
) -> Result<T> {
    let (stop, mut delays) = (&options.stop, backoff().build());
    loop {
        match work() {
            Err(error)
                if error.is_store_outage() && polls(job, options) && !stop.is_requested() =>
            {
                let delay = delays.next().unwrap_or(LONGEST_DELAY);
                tracing::warn!("{error}\n  trying again in {delay:.1?}");
                stop.sleep(delay, || stop.is_requested());
            }
            result => return result,
        }
    }
}

fn run_job(job: &Job, store: &Store, options: &RunOptions) -> Result<Report> {
    with_context(job, Some(store), options, |context| {
        let parts: Vec<String> = job.pipes.iter().map(|pipe| part(context, pipe)).collect();
        let epochs = outlast_outage(job, options, || {
            let names = job.pipes.iter().map(|pipe| &*pipe.name);
            let epochs = context.in_store(|tx| pipes::register(tx, names.zip(&parts)))?;
            context.wait_for_log().map(|()| epochs)
        })?;

        let has_run: Vec<AtomicBool> = job.pipes.iter().map(|_| AtomicBool::new(false)).collect();
        let run_pipe = |index: usize, waits: Vec<usize>| {
            let mut first_run = Some(FirstRun {
                context,
                done: &has_run[index],
            });
            let ready = || waits.iter().all(|&i| has_run[i].load(Ordering::Acquire));
            (options.stop).sleep(Duration::MAX, || ready() || context.is_stopping());
            let (pipe, part, epoch) = (&job.pipes[index], &parts[index], epochs[index]);
            let ended = catch_panic(|| supervise(context, pipe, part, epoch, &mut first_run));
            if ended.as_ref().is_err_and(Error::is_fatal) {
                context.halted.store(true, Ordering::Release);
                options.stop.wake();
            }
            ended.err()
        };
        let errors: Vec<Error> = std::thread::scope(|scope| {
            let spawn = |(index, waits)| scope.spawn(move || run_pipe(index, waits));
            let threads = Vec::from_iter(dependencies(job).into_iter().enumerate().map(spawn));
            threads.into_iter().filter_map(join).collect()
        });
        let acknowledged = context.wait_for_log();
        match Error::all(errors.into_iter().chain(acknowledged.err())) {
            Some(error) => Err(error),
            None => Ok(Report {
                counts: *context.counts.lock(),
                stopped: options.stop.is_requested(),
            }),
        }
    })
}

/// Tells a receiver's threads apart in its record.
fn part(context: &Context<'_>, pipe: &Pipe) -> String {
    match &pipe.source {
        Source::Stream(spec) => stream::part(spec, &context.systems[&pipe.system].identity()),
        _ => String::new(),
    }
}

/// Lets the pipes that wait for this one start, when dropped.
struct FirstRun<'a> {
    context: &'a Context<'a>,
    done: &'a AtomicBool,
}

impl Drop for FirstRun<'_> {
    fn drop(&mut self) {
        self.done.store(true, Ordering::Release);
        self.context.options.stop.wake();
    }
}

fn supervise(
    context: &Context<'_>,
    pipe: &Pipe,
    part: &str,
    epoch: i64,
    first_run: &mut Option<FirstRun<'_>>,
) -> Result<()> {
    let interval = interval(pipe, context.options);
    let backoff = match interval {
        Some(_) => backoff(),
        None => backoff().with_max_times(MAX_RETRIES),
    };
    let mut delays = backoff.build();
    let (mut full_request, mut is_current) = (context.full_request, false);
    let mut noted: Option<(Instant, Option<String>)> = None;
    while !context.is_stopping() {
        let run = PipeRun {
            full_request,
            is_current,
            ..PipeRun::new(context, pipe, epoch)
        };
        // Each attempt loads its cursors anew, so a commit whose outcome was unknown is settled by
        // then.
        let result = outlast_outage(context.job, context.options, || {
            catch_panic(|| attempt(&run))
        });
        let counts = run.counts.into_inner();
        let error = match result {
            Err(error) if error.kind() == ErrorKind::Stopped => return Ok(()),
            // Noting it would only wait for the log again.
            Err(error) if error.is_store_outage() && context.is_stopping() => return Err(error),
            result => result.err(),
        };
        let was_current = std::mem::replace(&mut is_current, error.is_none());
        let text = error.as_ref().map(Error::to_string);
        let idle = counts.written == 0 && counts.deleted == 0;
        let same = noted.as_ref().filter(|(_, last)| *last == text);
        let is_repeated = same.is_some();
        let known = same.is_some_and(|(at, _)| idle && at.elapsed() < NOTE_IDLE_EVERY);
        let note = if known {
            Ok(())
        } else {
            outlast_outage(context.job, context.options, || {
                context.in_store(|tx| pipes::note_run(tx, &pipe.name, part, text.as_deref()))
            })
        };
        let mut errors = error.iter().chain(note.as_ref().err());
        if let Some(fatal) = errors.find(|error| error.is_fatal()) {
            return Err(fatal.clone());
        }
        if !known {
            noted = note.is_ok().then(|| (Instant::now(), text));
        }

        if error.is_none() || !idle {
            delays = backoff.build();
        }
        let lost = error.as_ref().map(Error::kind) == Some(ErrorKind::Unavailable);
        let delay = match (&error, interval) {
            (None, interval) => interval,
            (Some(_), _) if lost => delays.next(),
            // `sync` exits, unless the error may have come from a race with a schema change.
            (Some(error), _)
                if !context.job.waits_for_databases
                    && (is_repeated || (error.kind() == ErrorKind::Config && !was_current)) =>
            {
                None
            }
            (Some(_), interval) => interval.and_then(|interval| Some(delays.next()?.max(interval))),
        };
        let Some(delay) = delay else {
            return error.map_or(Ok(()), Err);
        };
        match &error {
            Some(error) => tracing::warn!("{error}\n  trying again in {delay:.1?}"),
            None => full_request = None,
        }
        if !lost || interval.is_some() {
            first_run.take();
        }
        context.options.stop.sleep(delay, || context.is_stopping());
    }
    Ok(())
}

fn attempt(run: &PipeRun<'_>) -> Result<()> {
    run.proceed()?;
    let (place, stopped) = (&run.pipe.place, || run.context.is_stopping());
    let prepare = |mut sink| -> Result<_> {
        if let SinkKind::Statement(program) = &run.pipe.sink.kind {
            sink = program.tested(run.sink, sink)?;
        }
        run.create_cursor_table(&mut sink).map(|()| sink)
    };
    if let Source::Messages(spec) = &run.pipe.source {
        let mut sink = run.sink.acquire(&stopped).and_then(prepare).within(place)?;
        return messages::run(run, spec, &mut sink).within(place);
    }
    let (source, sink) = System::acquire_both(run.source, run.sink, &stopped).within(place)?;
    let sink = prepare(sink).within(place)?;
    let mut connections = Connections { source, sink };
    match &run.pipe.source {
        Source::Stream(spec) => {
            let stream = connections.source.read(|tx| Stream::resolve(tx, spec))?;
            stream.run(run, &mut connections).within(place)
        }
        _ if run.pipe.follows() => follow::attempt::run(run, &mut connections),
        _ => tap::run(run, &mut connections.source, &mut connections.sink),
    }
}

impl Job {
    /// Checks tables, columns and queries against the databases outside the store, and writes
    /// nothing.
    ///
    /// [`Job::run`] does this too. Calling it first avoids creating a store for a job that cannot
    /// run. A database that is down is an error for [`Job::sync`]; a job file's pipes wait for it.
    pub fn check(&self) -> Result<()> {
        with_context(self, None, &RunOptions::default(), |_| Ok(()))
    }

    /// Runs all the pipes, each on its own thread, and returns once their commits are acknowledged.
    ///
    /// A pipe that fails does not stop the others; its error is returned when they have ended.
    pub fn run(&self, store: &Store, options: &RunOptions) -> Result<Report> {
        run_job(self, store, options)
    }
}
