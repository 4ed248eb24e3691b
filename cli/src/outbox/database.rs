//! The way to an outbox's database. No error here quotes the URL, which may hold a password.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use rktmq_transaction::sqlx::pool::PoolOptions;
use rktmq_transaction::sqlx::{Connection, Pool};
use rktmq_transaction::{Dialect, Outbox};
use tokio::time::timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
#[command(next_help_heading = "Database")]
pub(crate) struct Database {
    /// A postgres://, mysql:// or sqlite:// URL. Other users can see an option, so put a URL that
    /// has a password into the variable
    #[arg(short, long, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database: String,
    /// The outbox's table, which may start with a schema and a dot
    #[arg(long, default_value = "rktmq_outbox", value_name = "NAME")]
    table: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Postgres,
    MySql,
    Sqlite,
}

impl Database {
    fn scheme(&self) -> &str {
        self.database.trim().split(':').next().unwrap_or_default()
    }

    pub(super) fn kind(&self) -> Result<Kind> {
        Ok(match self.scheme() {
            "postgres" | "postgresql" => Kind::Postgres,
            "mysql" | "mariadb" => Kind::MySql,
            "sqlite" => Kind::Sqlite,
            _ => bail!("the database's URL must start with postgres://, mysql:// or sqlite://"),
        })
    }

    /// An outbox that is good only for its SQL.
    pub(super) fn unconnected<DB: Dialect>(&self) -> Result<Outbox<DB>> {
        self.outbox(&Pool::connect_lazy(&format!("{}://", self.scheme()))?)
    }

    pub(super) async fn connect<DB: Dialect>(&self) -> Result<Outbox<DB>> {
        let url = self.database.trim();
        let Some((_, address)) = url.split_once(':') else {
            bail!("the database needs a whole URL, such as {url}://host/name");
        };
        // The rest of a password that has a slash would pass for a name, which servers quote.
        let path = match address.strip_prefix("//") {
            Some(address) => address.split_once('/').map_or("", |(_, path)| path),
            None => address,
        };
        let name = path.split('?').next().unwrap_or_default();
        ensure!(
            self.kind()? == Kind::Sqlite || !name.contains('@'),
            "the database's URL has an @ in its path; begin it with ://, and in a password write / as %2F"
        );
        let options: <DB::Connection as Connection>::Options = url.parse().map_err(|_| {
            anyhow!("the database's URL is not valid; in a password, write / ? # as %2F %3F %23")
        })?;
        // A pool would try for 30 s, and then not tell what was wrong.
        match timeout(CONNECT_TIMEOUT, DB::Connection::connect_with(&options)).await {
            Ok(Ok(connection)) => drop(connection.close().await),
            Ok(Err(error)) => bail!("cannot connect to the database: {error}"),
            Err(_) => bail!("the database did not answer within {CONNECT_TIMEOUT:?}"),
        }
        self.outbox(&PoolOptions::new().connect_lazy_with(options))
    }

    fn outbox<DB: Dialect>(&self, pool: &Pool<DB>) -> Result<Outbox<DB>> {
        Ok(Outbox::new(pool).table(&self.table)?)
    }
}
