//! A job, and the top level of its file.

use std::path::{Path, PathBuf};

use pagewake_etl_core::config::{Document, Fields};
use pagewake_etl_core::driver::Use;
use pagewake_etl_core::error::Result;

use super::spec::Pipe;
use super::system;
use super::{broker, pipe, receiver};
use crate::pool::SystemSpec;
use crate::store::STORE;

const KEYS: &[&str] = &[
    "store",
    "log",
    "key_file",
    "systems",
    "pipes",
    "data_receiver",
    "global_defaults",
];
/// Sections of a receiver's configuration that are about sending data on.
const PASSED_OVER: &[&str] = &["transforms", "data_transmit", "sight_machine_cloud"];

/// Pipes and the systems that they connect. `docs/jobs.md` describes the file.
pub struct Job {
    pub(crate) store: Option<PathBuf>,
    pub(crate) log: Option<String>,
    pub(crate) key_file: Option<PathBuf>,
    /// Whether a database that is down at the start is waited for, or is an error.
    pub(crate) waits_for_databases: bool,
    pub(crate) systems: Vec<SystemSpec>,
    pub(crate) pipes: Vec<Pipe>,
}

impl Job {
    /// Reads a YAML or JSON file, and the environment variables that it names.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(&Document::load(path.as_ref())?)
    }

    /// As [`Job::load`], from text whose paths are relative to `directory`.
    pub fn parse(text: &str, directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        Self::read(&Document::parse(text, "job".to_owned(), directory)?)
    }

    /// The store's directory, if the file names one.
    pub fn store(&self) -> Option<&Path> {
        self.store.as_deref()
    }

    /// The URL of the store's log, if the file names one.
    pub fn log(&self) -> Option<&str> {
        self.log.as_deref()
    }

    /// The store's key file, if the file names one.
    pub fn key_file(&self) -> Option<&Path> {
        self.key_file.as_deref()
    }

    pub(crate) fn read(document: &Document) -> Result<Self> {
        let root = Fields::root(document)?;
        root.allow(&[KEYS, PASSED_OVER].concat())?;
        for section in PASSED_OVER.iter().filter(|section| root.has(section)) {
            tracing::warn!(
                "{}: the section {section:?} is passed over",
                root.place_at(section)
            );
        }
        let mut fail_if_empty = false;
        if let Some(defaults) = root.map("global_defaults")? {
            defaults.allow(&["if_source_empty"])?;
            fail_if_empty = pipe::fail_if_empty(&defaults)?.unwrap_or(false);
        }
        let mut job = Self {
            store: root.path("store")?,
            log: system::log_url(&root)?,
            key_file: root.path("key_file")?,
            waits_for_databases: true,
            systems: Vec::new(),
            pipes: Vec::new(),
        };
        let systems = root.map("systems")?;
        let pipes = root.maps("pipes")?;
        let sink_system = |pipe: &Fields<'_>| pipe.map("sink").ok()??.name("system").ok()?;
        let written: Vec<String> = pipes.iter().filter_map(sink_system).collect();
        let names: Vec<&str> = systems.iter().flat_map(Fields::keys).collect();
        let mut brokers = broker::Brokers::new();
        if let Some(systems) = &systems {
            for &name in &names {
                if name == STORE {
                    let message = "the name \"store\" is taken by the job's own store";
                    return Err(systems.error_at(name, message));
                }
                let fields = system::entry(systems, name)?.about(format!("system {name:?}"));
                if let Some((spec, url)) = broker::system(name, &fields)? {
                    job.systems.push(spec);
                    brokers.insert(name.to_owned(), url);
                    continue;
                }
                let is_written = written.iter().any(|system| system == name);
                let used = if is_written { Use::Sink } else { Use::Source };
                job.systems
                    .push(system::read(name.to_owned(), &fields, used)?);
            }
        }
        for fields in pipes {
            let specs = &mut job.systems;
            let pipe = pipe::read(fields.clone(), &names, &brokers, specs, fail_if_empty)?;
            job.claim(&pipe.name, &fields)?;
            job.pipes.push(pipe);
        }
        for fields in root.maps("data_receiver")? {
            let receiver = receiver::read(fields.clone())?;
            job.claim(&receiver.name, &fields)?;
            job.systems.extend(receiver.systems);
            job.pipes.extend(receiver.pipes);
        }
        if job.pipes.is_empty() {
            return Err(root
                .error("the job has nothing to do")
                .hint("give it \"pipes\" or a \"data_receiver\""));
        }
        Ok(job)
    }

    /// Cursors are saved under a pipe's or receiver's name, so no two can share one.
    fn claim(&self, name: &str, fields: &Fields<'_>) -> Result<()> {
        if self.pipes.iter().any(|pipe| pipe.name == name) {
            return Err(fields.error(format!("another pipe or receiver is named {name:?}")));
        }
        Ok(())
    }
}
