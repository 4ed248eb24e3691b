//! Throwaway databases, and the little SQL that the test runs on all of them.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rktmq_transaction::Dialect;
use rktmq_transaction::sqlx::pool::PoolOptions;
use rktmq_transaction::sqlx::{self, AssertSqlSafe, Connection, Executor, Pool, Row};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use xtask::Scratch;

use crate::process::{SETPRIV, tethered};
use crate::until;

/// The user and the group that servers run as in place of root.
const NOBODY: u32 = 65_534;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Database {
    Sqlite,
    Mariadb,
    Postgres,
}

/// Awaits a generic function with the sqlx type for a [`Database`].
macro_rules! with_dialect {
    ($database:expr, $module:ident::$function:ident($($argument:expr),*)) => {{
        use rktmq_transaction::sqlx::{MySql, Postgres, Sqlite};
        match $database {
            Database::Sqlite => $module::$function::<Sqlite>($($argument),*).await,
            Database::Mariadb => $module::$function::<MySql>($($argument),*).await,
            Database::Postgres => $module::$function::<Postgres>($($argument),*).await,
        }
    }};
}
pub(crate) use with_dialect;

pub(crate) trait Sql: Dialect {
    /// Runs a statement, and returns its first column, which must be text.
    fn ask(
        db: &mut Self::Connection,
        sql: String,
    ) -> impl Future<Output = sqlx::Result<Vec<String>>> + Send;
}

macro_rules! sql {
    ($($database:ty),*) => {$(
        impl Sql for $database {
            async fn ask(db: &mut Self::Connection, sql: String) -> sqlx::Result<Vec<String>> {
                let rows = db.fetch_all(sqlx::raw_sql(AssertSqlSafe(sql))).await?;
                rows.iter().map(|row| row.try_get_unchecked(0)).collect()
            }
        }
    )*};
}
sql!(sqlx::Sqlite, sqlx::MySql, sqlx::Postgres);

pub(crate) async fn ask<DB: Sql>(pool: &Pool<DB>, sql: &str) -> sqlx::Result<Vec<String>> {
    DB::ask(&mut *pool.acquire().await?, sql.into()).await
}

/// An empty database with its default isolation and lock timeouts, until this is dropped.
pub(crate) struct Instance {
    pub(crate) database: Database,
    pub(crate) url: String,
    server: Option<Child>,
    scratch: Scratch,
}

impl Instance {
    pub(crate) fn start(database: Database) -> Result<Self> {
        let scratch = Scratch::new()?;
        let home = scratch.path();
        if geteuid().is_root() {
            chown(home, Some(NOBODY), Some(NOBODY))?;
        }
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let (url, server) = match database {
            Database::Sqlite => (format!("sqlite://{}/shop.db?mode=rwc", home.display()), None),
            Database::Mariadb => {
                (format!("mysql://root@127.0.0.1:{port}/shop"), Some(mariadb(home, port)?))
            }
            Database::Postgres => {
                (format!("postgres://shop@127.0.0.1:{port}/postgres"), Some(postgres(home, port)?))
            }
        };
        Ok(Self { database, url, server, scratch })
    }

    /// Waits for the server.
    pub(crate) async fn connect<DB: Sql>(&self) -> Result<Pool<DB>> {
        let options = <DB::Connection as Connection>::Options::from_str(&self.url)?;
        let ready = until("the database", async || {
            DB::Connection::connect_with(&options).await?.close().await?;
            Ok(true)
        });
        ready.await.with_context(|| log(self.scratch.path()))?;
        let pool = PoolOptions::new().connect_lazy_with(options);
        if self.database == Database::Sqlite {
            ask(&pool, "PRAGMA journal_mode = WAL").await?;
        }
        Ok(pool)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            // PostgreSQL takes its other processes and its shared memory with it only on QUIT.
            let signal =
                if self.database == Database::Postgres { Signal::QUIT } else { Signal::KILL };
            let _ = kill_process(Pid::from_child(server), signal);
            let _ = server.wait();
        }
    }
}

/// Without accounts the server needs no installation, and a folder is a database.
fn mariadb(home: &Path, port: u16) -> Result<Child> {
    let program = Path::new("/usr/sbin/mariadbd");
    ensure!(program.exists(), "no {program:?}: install MariaDB (Debian: mariadb-server-core)");
    run(server(Path::new("mkdir"), "KILL", home)?.args(["-p", "data/shop"]), home)?;
    let mut command = server(program, "KILL", home)?;
    command.args(["--no-defaults", "--skip-grant-tables", "--bind-address=127.0.0.1"]);
    command.arg(format!("--datadir={}/data", home.display())).arg(format!("--port={port}"));
    command.args(["--socket=socket", "--innodb-log-file-size=16M"]).spawn().context(SETPRIV)
}

fn postgres(home: &Path, port: u16) -> Result<Child> {
    let releases = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let folders = releases.map(|release| release.path().join("bin"));
    let programs: PathBuf = folders
        .filter(|folder| folder.join("initdb").exists())
        .max()
        .context("no /usr/lib/postgresql/*/bin/initdb: install PostgreSQL (Debian: postgresql)")?;
    let mut init = server(&programs.join("initdb"), "KILL", home)?;
    run(init.args(["-D", "data", "-U", "shop", "-A", "trust", "--no-sync", "--no-locale"]), home)?;
    let mut command = server(&programs.join("postgres"), "QUIT", home)?;
    command.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]);
    command.spawn().context(SETPRIV)
}

fn server(program: &Path, last_signal: &str, home: &Path) -> Result<Command> {
    let mut command = tethered(last_signal);
    if geteuid().is_root() {
        command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
        command.arg("--clear-groups");
    }
    let log = File::options().create(true).append(true).open(home.join("log"))?;
    command.arg(program).current_dir(home).stdout(log.try_clone()?).stderr(log);
    Ok(command)
}

fn run(command: &mut Command, home: &Path) -> Result<()> {
    ensure!(command.status().context(SETPRIV)?.success(), "{command:?} failed; {}", log(home));
    Ok(())
}

fn log(home: &Path) -> String {
    format!("the database's log:\n{}", fs::read_to_string(home.join("log")).unwrap_or_default())
}
