//! The kinds of fault.

use derive_more::Display;

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Its clients still reach it.
    #[display("partition: a server from the others")]
    IsolateServer,
    #[display("partition: between servers, one way")]
    OneWayRoutes,
    /// Both still reach the third.
    #[display("partition: between two servers of three")]
    CutRoute,
    #[display("partition: a server and a node from the rest")]
    Split,
    #[display("partition: all nodes from the servers")]
    IsolateAllNodes,
    #[display("partition: a node from the servers")]
    IsolateNode,
    #[display("partition: a node's requests only")]
    CutRequests,
    #[display("partition: a node's answers only")]
    CutAnswers,
    #[display("partition: a node from two servers of three")]
    ConfineNode,
    #[display("slow links between servers")]
    SlowServer,
    #[display("slow links of a node")]
    SlowNode,
    #[display("pause of a server")]
    PauseServer,
    #[display("pause of a node")]
    PauseNode,
    #[display("kill of a server")]
    KillServer,
    #[display("kill of all servers")]
    KillAllServers,
    #[display("kill of a node")]
    KillNode,
    #[display("lost directory of a server")]
    WipeServer,
    #[display("lost directory of a node")]
    WipeNode,
    #[display("restart of a server as the newest NATS")]
    UpgradeServer,
}

impl Kind {
    pub fn is_partition(self) -> bool {
        self <= Self::ConfineNode
    }
}
