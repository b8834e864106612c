//! Every make of database that a job may name, whether or not this build has its driver.

use super::Database;

#[cfg(not(all(
    feature = "postgresql",
    feature = "mysql",
    feature = "mssql",
    feature = "oracle",
    feature = "kusto",
    feature = "bigquery",
    feature = "firebird",
    feature = "odbc"
)))]
const fn absent(
    names: &'static [&'static str],
    keys: &'static [&'static str],
    why: &'static str,
) -> Database {
    Database {
        names,
        keys,
        configure: Err(why),
    }
}

// Known to every build, so that one without the driver names the feature and not an unknown key.
pub(super) const ORACLE_KEYS: &[&str] = &["service_name", "sid"];
pub(super) const KUSTO_KEYS: &[&str] = &[
    "azure_ad_client_id",
    "azure_ad_client_secret",
    "azure_ad_tenant_id",
    "azure_user_msi",
    "kusto_endpoint",
    "azure_ad_authority_host",
    "azure_msi_endpoint",
];
pub(super) const BIGQUERY_KEYS: &[&str] = &[
    "gcloud_b64_credentials",
    "bigquery_project_id",
    "bigquery_dataset",
    "bigquery_location",
    "bigquery_endpoint",
    "gcloud_token_endpoint",
];

pub(crate) const DATABASES: &[Database] = &[
    super::sqlite::DATABASE,
    #[cfg(feature = "postgresql")]
    super::postgresql::DATABASE,
    #[cfg(not(feature = "postgresql"))]
    absent(
        &["postgresql", "postgres"],
        &[],
        "this build lacks the cargo feature `postgresql`",
    ),
    #[cfg(feature = "mysql")]
    super::mysql::DATABASE,
    #[cfg(not(feature = "mysql"))]
    absent(
        &["mysql", "mariadb"],
        &[],
        "this build lacks the cargo feature `mysql`",
    ),
    #[cfg(feature = "mssql")]
    super::mssql::DATABASE,
    #[cfg(not(feature = "mssql"))]
    absent(
        &["mssql", "sqlserver"],
        &[],
        "this build lacks the cargo feature `mssql`",
    ),
    #[cfg(feature = "oracle")]
    super::oracle::DATABASE,
    #[cfg(not(feature = "oracle"))]
    absent(
        &["oracle"],
        ORACLE_KEYS,
        "this build lacks the cargo feature `oracle`",
    ),
    #[cfg(feature = "kusto")]
    super::kusto::DATABASE,
    #[cfg(not(feature = "kusto"))]
    absent(
        &["kustosql"],
        KUSTO_KEYS,
        "this build lacks the cargo feature `kusto`",
    ),
    #[cfg(feature = "bigquery")]
    super::bigquery::DATABASE,
    #[cfg(not(feature = "bigquery"))]
    absent(
        &["bigquery"],
        BIGQUERY_KEYS,
        "this build lacks the cargo feature `bigquery`",
    ),
    #[cfg(feature = "firebird")]
    super::firebird::DATABASE,
    #[cfg(not(feature = "firebird"))]
    absent(
        &["firebird", "firebirdsql"],
        &[],
        "this build lacks the cargo feature `firebird`",
    ),
    #[cfg(feature = "odbc")]
    super::odbc::DATABASE,
    #[cfg(not(feature = "odbc"))]
    absent(&["odbc"], &[], "this build lacks the cargo feature `odbc`"),
];

#[cfg(test)]
mod tests {
    use crate::job::Job;

    #[test]
    fn a_feature_is_named_exactly_when_the_build_lacks_it() {
        for (keys, feature, built) in [
            (
                "database_type: firebird",
                "firebird",
                cfg!(feature = "firebird"),
            ),
            ("database_type: odbc", "odbc", cfg!(feature = "odbc")),
            ("database_type: mssql", "mssql", cfg!(feature = "mssql")),
            (
                "database_type: oracle, sid: a",
                "oracle",
                cfg!(feature = "oracle"),
            ),
            (
                "database_type: bigquery, bigquery_dataset: a",
                "bigquery",
                cfg!(feature = "bigquery"),
            ),
            (
                "database_type: kustosql, azure_user_msi: a",
                "kusto",
                cfg!(feature = "kusto"),
            ),
        ] {
            let job = format!(
                "{{ systems: {{ db: {{ {keys} }} }}, pipes: [{{ name: p, source: {{ type: tap, system: db }} }}] }}"
            );
            let error = Job::parse(&job, ".").err().unwrap().to_string();
            assert_eq!(
                error.contains(&format!("feature `{feature}`")),
                !built,
                "{error}"
            );
        }
    }
}
