//! Throwaway SQL databases on loopback. Needs Linux.

use std::fmt;
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rustix::process::{Pid, Signal, geteuid, kill_process};

use crate::Scratch;

/// The context for a [`tethered`] command that does not start.
pub const SETPRIV: &str = "cannot run `setpriv` (Debian: util-linux)";

/// Runs the program in its next arguments, which gets `signal` if this thread dies.
pub fn tethered(signal: &str) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", signal]).stdin(Stdio::null());
    command
}

/// The user and the group that servers run as in place of root.
const NOBODY: u32 = 65_534;

/// A kind of database.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Database {
    /// SQLite, in a file
    Sqlite,
    /// Debian's MariaDB
    Mariadb,
    /// Debian's PostgreSQL
    Postgres,
    /// MySQL 8, with the path of its server in MYSQLD
    Mysql,
    /// PostgreSQL behind PgBouncer 1.21 or later in transaction mode, with its path in PGBOUNCER
    Pgbouncer,
}

impl Database {
    /// Whether it speaks PostgreSQL's SQL.
    pub fn is_postgres(self) -> bool {
        matches!(self, Self::Postgres | Self::Pgbouncer)
    }

    /// The type of a column of bytes.
    pub fn blob(self) -> &'static str {
        if self.is_postgres() { "BYTEA" } else { "LONGBLOB" }
    }

    /// The type of a primary key that counts up.
    pub fn serial(self) -> &'static str {
        match self {
            Self::Sqlite => "INTEGER PRIMARY KEY",
            Self::Mariadb | Self::Mysql => "BIGINT AUTO_INCREMENT PRIMARY KEY",
            Self::Postgres | Self::Pgbouncer => "BIGSERIAL PRIMARY KEY",
        }
    }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// An empty database with its default isolation and lock timeouts, until this is dropped.
pub struct Instance {
    /// Its kind.
    pub database: Database,
    /// Its address, for sqlx or psql.
    pub url: String,
    servers: Vec<Child>,
    scratch: Scratch,
}

impl Instance {
    /// Starts it, and does not wait for it.
    pub fn start(database: Database) -> Result<Self> {
        let scratch = Scratch::new()?;
        if geteuid().is_root() {
            chown(scratch.path(), Some(NOBODY), Some(NOBODY))?;
        }
        let port = free_port()?;
        let mut instance = Self { database, url: String::new(), servers: Vec::new(), scratch };
        let home = instance.scratch.path();
        let postgres_url = |port: u16| format!("postgres://shop@127.0.0.1:{port}/postgres");
        instance.url = match database {
            Database::Sqlite => format!("sqlite://{}/shop.db?mode=rwc", home.display()),
            Database::Mariadb | Database::Mysql => {
                let start = if database == Database::Mysql { mysql } else { mariadb };
                instance.servers.push(start(home, port)?);
                format!("mysql://root@127.0.0.1:{port}/shop")
            }
            Database::Postgres => {
                instance.servers.push(postgres(home, port)?);
                postgres_url(port)
            }
            Database::Pgbouncer => {
                instance.servers.push(postgres(home, port)?);
                let front = free_port()?;
                instance.servers.push(pgbouncer(home, front, port)?);
                postgres_url(front)
            }
        };
        Ok(instance)
    }

    /// What the servers have printed.
    pub fn log(&self) -> String {
        log(self.scratch.path())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        for server in &mut self.servers {
            // PostgreSQL takes its other processes and its shared memory with it only on QUIT.
            let signal = if self.database.is_postgres() { Signal::QUIT } else { Signal::KILL };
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

fn mysql(home: &Path, port: u16) -> Result<Child> {
    let program = std::env::var_os("MYSQLD").context("set MYSQLD to the path of MySQL's mysqld")?;
    let data = format!("--datadir={}/data", home.display());
    let mut init = server(Path::new(&program), "KILL", home)?;
    run(init.args(["--no-defaults", "--initialize-insecure", &data]), home)?;
    fs::write(home.join("init.sql"), "CREATE DATABASE shop;\n")?;
    let mut command = server(Path::new(&program), "KILL", home)?;
    command.args(["--no-defaults", &data, "--bind-address=127.0.0.1", "--mysqlx=off"]);
    command.arg(format!("--port={port}")).arg(format!("--init-file={}/init.sql", home.display()));
    command.arg("--socket=socket").spawn().context(SETPRIV)
}

/// The pool is smaller than its clients' pools together, so they do change connections.
fn pgbouncer(home: &Path, port: u16, postgres_port: u16) -> Result<Child> {
    let program =
        std::env::var_os("PGBOUNCER").context("set PGBOUNCER to the path of pgbouncer")?;
    let settings = format!(
        "[databases]
postgres = host=127.0.0.1 port={postgres_port} user=shop
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 24
server_round_robin = 1
server_login_retry = 1
ignore_startup_parameters = extra_float_digits
max_prepared_statements = 200
"
    );
    fs::write(home.join("pgbouncer.ini"), settings)?;
    server(Path::new(&program), "KILL", home)?.arg("pgbouncer.ini").spawn().context(SETPRIV)
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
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
