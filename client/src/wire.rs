//! One open socket to an owner.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::board::Board;
use crate::channel::Channel;
use crate::failure::{Failure, FailureKind};
use crate::protocol::{Reply, Request, Settings, Welcome};
use crate::socket::{self, SocketFile};
use crate::spin::Spin;

/// The owner's own waits end within the commit timeout. If it takes this much longer, it is stuck.
const GRACE: Duration = Duration::from_secs(10);

pub struct Wire {
    pub channel: Channel,
    pub board: Arc<Board>,
    pub welcome: Welcome,
    pub file: SocketFile,
    /// It leads to a private reader, which serves only while the store has no owner.
    pub is_stand_in: bool,
    pub answer_spin: Spin,
    pub commit_spin: Spin,
}

pub enum NoWire {
    /// Nobody listens, or this process may not connect.
    Absent,
    /// The owner is ending, or has only just begun.
    Dropped,
    Refused(Failure),
}

/// A commit that its owner has sealed, and that the log may not hold yet.
#[derive(Clone)]
pub struct Pipelined {
    pub position: u64,
    pub(crate) owner: u64,
    /// It outlives the owner, and so tells how far that had come.
    pub(crate) board: Arc<Board>,
}

impl Pipelined {
    pub fn is_acknowledged(&self) -> bool {
        self.board.acknowledged() >= self.position
    }
}

impl Wire {
    pub fn open(directory: &Path, process: u64, settings: &Settings) -> Result<Self, NoWire> {
        let (stream, file) = socket::connect(directory).map_err(|_| NoWire::Absent)?;
        let mut channel = Channel::new(stream);
        let hello = Request::Hello {
            process,
            settings: settings.clone().into(),
        };
        let mut introduce = || {
            channel.set_timeout(Some(settings.commit_timeout().saturating_add(GRACE)))?;
            let board = channel.hear_greeting()?;
            channel.send(&hello, &[])?;
            loop {
                match channel.receive()? {
                    Reply::Pending => {}
                    reply => return io::Result::Ok((reply, board)),
                }
            }
        };
        match introduce() {
            Ok((Reply::Welcome(welcome), board)) => Ok(Self {
                channel,
                board: board.into(),
                welcome,
                file,
                is_stand_in: settings.at.is_none() && directory != settings.directory,
                answer_spin: Spin::for_messages(),
                commit_spin: Spin::for_commits(),
            }),
            Ok((Reply::Failed(failure), _)) => Err(NoWire::Refused(failure)),
            Ok(_) => Err(NoWire::Refused(Failure::unexpected())),
            Err(cause) => Err(explain(directory, &cause)),
        }
    }

    /// Whether a new connection may use it.
    pub fn is_sound(&self) -> bool {
        !self.channel.is_inherited() && !self.board.is_closed() && self.file.is_in_place()
    }

    pub fn pipelined(&self, position: u64) -> Pipelined {
        Pipelined {
            position,
            owner: self.welcome.owner,
            board: self.board.clone(),
        }
    }
}

fn explain(directory: &Path, cause: &io::Error) -> NoWire {
    let owner = format!("the process that owns the store {}", directory.display());
    NoWire::Refused(match cause.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            return NoWire::Dropped;
        }
        ErrorKind::Unsupported => FailureKind::Config.saying(format_args!(
            "{owner} runs another version of Pagewake: {cause}. \
             Stop the store's other processes, or give all the same version"
        )),
        ErrorKind::WouldBlock => FailureKind::Unavailable.saying(owner + " does not answer"),
        _ => FailureKind::Unavailable.saying(format_args!("cannot reach {owner}: {cause}")),
    })
}

/// Tells the owner in `directory` that this process is done, and waits if it then closes the store.
pub fn leave(directory: &Path, process: u64, timeout: Duration) -> io::Result<()> {
    let mut channel = Channel::new(socket::connect(directory)?.0);
    channel.set_timeout(Some(timeout))?;
    channel.hear_greeting()?;
    channel.send(&Request::Leave { process }, &[])?;
    channel.wait().map(drop)
}
