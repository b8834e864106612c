//! One Pagewake process, with its clients. It tells the round what happens on standard output.

mod clients;
pub mod event;
pub mod lists;

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use pagewake::internals::check_running;
use pagewake::{Builder, Connection, ErrorKind, Store};

use self::clients::Clients;
use self::event::Event;
use crate::history::Clock;

const REOPEN_PAUSE: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct Options {
    number: usize,
    directory: PathBuf,
    log: String,
    clock_origin_nanos: u64,
    #[arg(long)]
    read_only: bool,
}

/// Runs until standard input is closed. Each line there is a time, in milliseconds, until which the
/// clients only read.
pub fn run(options: &Options) -> ! {
    tracing_subscriber::fmt()
        .with_env_filter("pagewake=debug")
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .without_time()
        .init();
    let origin = Duration::from_nanos(options.clock_origin_nanos);
    let clients = Clients::new(options.number, Clock { origin });
    let builder = lists::builder(&options.directory, &options.log).create(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            loop {
                if let Err(error) = serve(builder.clone(), options.read_only, &clients) {
                    Event::of(&error).emit();
                }
                thread::sleep(REOPEN_PAUSE);
            }
        });
        for line in std::io::stdin().lines().map_while(Result::ok) {
            clients.only_read_until(Duration::from_millis(line.parse().unwrap_or(0)));
        }
        std::process::exit(0)
    })
}

/// Follows the log, takes over if it can, and returns why it has stopped.
fn serve(builder: Builder, is_read_only: bool, clients: &Clients) -> pagewake::Result<()> {
    let opened = match is_read_only {
        true => builder.open_read_only(),
        false => builder.open_standby(),
    };
    let standby = match opened {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            eprintln!("cannot open yet: {error}");
            return Ok(());
        }
        opened => opened?,
    };
    let read = || clients.read(connect(|| standby.connect())?, false, || standby.check());
    if is_read_only {
        return read();
    }
    let store = thread::scope(|scope| {
        // A promotion ends these reads, and so does its failure.
        scope.spawn(read);
        standby.clone().promote()
    })?;
    drop(standby);
    Event::Promoted.emit();
    let stopped = lead(&store, clients);
    let _ = store.close();
    stopped
}

fn lead(store: &Store, clients: &Clients) -> pagewake::Result<()> {
    let is_running = || check_running(store);
    let connect = || connect(|| is_running().and_then(|()| store.connect()));
    let (reading, writing) = (connect()?, [connect()?, connect()?]);
    thread::scope(|scope| {
        for connection in writing {
            scope.spawn(|| clients.write(connection, is_running));
        }
        clients.read(reading, true, is_running)
    })
}

/// Connecting reads a page, which may have to come from a snapshot that is out of reach.
fn connect(attempt: impl Fn() -> pagewake::Result<Connection>) -> pagewake::Result<Connection> {
    loop {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::Unavailable => thread::sleep(REOPEN_PAUSE),
            outcome => return outcome,
        }
    }
}
