//! One module for each database that a Pagewake job can read or write.
//!
//! Databases differ in their protocols, catalogs and types, and the engine has to treat them alike
//! without changing a value. Each module does that for one make, by implementing the traits of
//! [`pagewake_etl_core::driver`], and has one line in the [`registry`].
//!
//! None of it is a stable API. Programs use `pagewake-etl`.

#[cfg(feature = "bigquery")]
mod bigquery;
pub mod dialects;
#[cfg(feature = "firebird")]
mod firebird;
#[cfg(any(feature = "odbc", feature = "mssql-kerberos"))]
mod kerberos;
#[cfg(feature = "kusto")]
mod kusto;
#[cfg(feature = "mssql")]
mod mssql;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "odbc")]
mod odbc;
#[cfg(feature = "oracle")]
mod oracle;
#[cfg(any(feature = "mysql", feature = "odbc"))]
mod output_variables;
#[cfg(feature = "postgresql")]
mod postgresql;
pub mod registry;
#[cfg(feature = "_rest")]
mod rest;
#[cfg(any(feature = "postgresql", feature = "mssql"))]
mod runtime;
pub mod sqlite;
#[cfg(any(
    feature = "postgresql",
    feature = "mysql",
    feature = "mssql",
    feature = "_rest"
))]
mod tls;
#[cfg(any(feature = "postgresql", feature = "mssql"))]
mod verifier;

/// For Pagewake's own fuzz targets. Each reads its input, and panics if it finds a fault.
#[doc(hidden)]
pub mod fuzzing {
    #[cfg(feature = "mysql")]
    pub use crate::mysql::fuzzing as mysql;
    #[cfg(feature = "postgresql")]
    pub use crate::postgresql::fuzzing as postgresql;
}
