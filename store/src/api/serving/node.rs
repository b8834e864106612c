//! What a server needs of a primary or a standby.

use std::sync::Arc;
use std::time::Duration;

use pagewake_recoverylog::Bookmark;
use pagewake_vfs::View;

use crate::api::local::Local;
use crate::api::status::{Role, Status};
use crate::context::StoreContext;
use crate::error::Result;

#[derive(Clone)]
pub enum Node {
    Primary(Local),
    Following(Arc<dyn Follows>),
}

/// A standby or a reader.
pub trait Follows: Send + Sync {
    fn context(&self) -> &Arc<StoreContext>;
    fn role(&self) -> Role;
    fn tip(&self) -> Bookmark;
    fn lag(&self) -> Duration;
    fn check(&self) -> Result<()>;
    fn is_promoting(&self) -> bool;
    fn view(&self) -> Result<Arc<dyn View>>;
    fn status(&self) -> Result<Status>;
    fn catch_up(&self) -> Result<()>;
}

impl Node {
    pub fn context(&self) -> &Arc<StoreContext> {
        match self {
            Self::Primary(local) => &local.open.primary.context,
            Self::Following(follower) => follower.context(),
        }
    }

    pub fn role(&self) -> Role {
        match self {
            Self::Primary(_) => Role::Primary,
            Self::Following(follower) => follower.role(),
        }
    }

    /// The last record that the log is known to hold.
    pub fn tip(&self) -> Bookmark {
        match self {
            Self::Primary(local) => local.open.primary.recorder.durable(),
            Self::Following(follower) => follower.tip(),
        }
    }

    /// Whether it is a standby that has nothing left to wait for.
    pub fn is_taking_over(&self) -> bool {
        matches!(self, Self::Following(follower) if follower.is_promoting())
            && self.context().has_writer_ended(&self.tip())
    }

    /// Fails once the node has stopped for good.
    pub fn check_running(&self) -> Result<()> {
        match self {
            Self::Primary(local) => local.open.primary.check(),
            Self::Following(follower) => follower.check(),
        }
    }

    pub fn status(&self) -> Result<Status> {
        match self {
            Self::Primary(local) => local.status(),
            Self::Following(follower) => follower.status(),
        }
    }
}
