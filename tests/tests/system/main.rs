//! Whole-system tests, in one binary so that it is linked once.

mod applications;
mod cli;
mod command;
mod drivers;
mod etl;
mod extension;
mod follow;
mod formats;
mod metrics;
mod network;
mod recovery;

/// Tests start in the order of their names. These mostly wait, for minutes, while the rest can work.
mod at_the_start {
    #[test]
    fn the_log_on_s3() {
        crate::network::s3_log::on_seaweedfs();
    }

    #[test]
    fn stores_on_s3() {
        crate::network::stores_on_seaweedfs();
    }

    #[test]
    fn the_log_on_minio() {
        crate::network::s3_log::on_minio();
    }

    #[test]
    fn stores_on_minio() {
        crate::network::stores_on_minio();
    }
}
