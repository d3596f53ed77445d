//! The tables on the network, packages and credentials.

use cofferdam_core::network::{Ecosystem, TrafficLimits};
use cofferdam_core::{Attach, Credential, Result, parse_duration};
use toml::{Spanned, Value};

use super::{Source, hint, number, plain};
use crate::RulesBuilder;
use crate::file::{CredentialTable, NetworkTable, PolicyFile};
use crate::network::parse_location;
use crate::reach::{check_credential, check_index, check_limits, check_service, pinned_name};
use crate::rule::Table;

impl Source<'_> {
    pub(super) fn reach(&self, builder: RulesBuilder, file: &PolicyFile) -> Result<RulesBuilder> {
        let mut builder = self.network(builder, &file.network)?;
        for (name, table) in &file.packages {
            let named = |known: &Ecosystem| known.to_string().eq_ignore_ascii_case(name.get_ref());
            let ecosystem = Ecosystem::all().find(named).ok_or_else(|| {
                let known: Vec<_> = Ecosystem::all().map(|known| known.to_string()).collect();
                let hint = hint(name.get_ref(), known.iter().map(String::as_str));
                self.error(name.span(), format_args!("\"{name}\" is no ecosystem{hint}"))
            })?;
            let mut indexes = Vec::new();
            if let Some(index) = &table.index {
                let list = index.get_ref().as_array().cloned();
                for each in list.unwrap_or_else(|| vec![index.get_ref().clone()]) {
                    let address = each.as_str().unwrap_or_default().trim();
                    check_index(address).map_err(|cause| self.error(index.span(), cause))?;
                    indexes.push(address.to_owned());
                }
            }
            builder = builder.registry(ecosystem, indexes);
            let lists = [&table.allow, &table.ask, &table.deny];
            builder =
                self.rules(builder, Table::Packages(ecosystem), table.default.as_ref(), lists)?;
        }
        for (name, table) in &file.credentials {
            let credential = self.credential(name.get_ref(), table)?;
            check_credential(&credential).map_err(|cause| self.error(name.span(), cause))?;
            builder = builder.credential(credential);
        }
        Ok(builder)
    }

    fn network(&self, builder: RulesBuilder, table: &NetworkTable) -> Result<RulesBuilder> {
        let lists = [&table.allow, &table.ask, &table.deny];
        let mut builder = self.rules(builder, Table::Network, None, lists)?;
        for (name, address) in &table.services {
            let text = address.get_ref().trim();
            check_service(text).map_err(|cause| self.error(address.span(), cause))?;
            builder = builder.service(name.to_lowercase(), text);
        }
        for (name, address) in &table.hosts {
            let failed = |cause| self.error(address.span(), cause);
            let parsed = address.get_ref().trim().parse();
            let parsed = parsed.map_err(|_| failed(format!("\"{address}\" is no IP address")))?;
            builder = builder.pin(pinned_name(name).map_err(failed)?, parsed);
        }
        for file in &table.ca {
            builder = builder.ca(self.locate(file)?);
        }
        let mut limits = TrafficLimits::default();
        limits.sent = self.parsed(&table.sent, str::parse)?;
        for (value, is_rate) in [(&table.connections, false), (&table.rate, true)] {
            *(if is_rate { &mut limits.rate } else { &mut limits.connections }) =
                self.parsed(value, number)?;
            if let Some(value) = value {
                check_limits(&limits).map_err(|cause| self.error(value.span(), cause))?;
            }
        }
        Ok(builder.traffic_limits(limits))
    }

    fn parsed<T>(
        &self,
        value: &Option<Spanned<Value>>,
        parse: fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let parse = |value: &Spanned<Value>| {
            parse(&plain(value)).map_err(|error| self.error(value.span(), error))
        };
        value.as_ref().map(parse).transpose()
    }

    fn credential(&self, name: &str, table: &CredentialTable) -> Result<Credential> {
        let text = table.source.get_ref().trim();
        let source = match text
            .split_once(':')
            .map(|(kind, rest)| (kind.to_lowercase(), rest.trim()))
        {
            Some((kind, path)) if kind == "file" => {
                format!(
                    "file:{}",
                    self.locate(&Spanned::new(table.source.span(), path.into()))?.display()
                )
            }
            Some((kind, rest)) if ["env", "command"].contains(&&*kind) => format!("{kind}:{rest}"),
            _ => text.into(),
        };
        let mut credential = Credential::new(name, source);
        for host in &table.hosts {
            credential.hosts.push(match parse_location(host.get_ref().trim()) {
                Ok((hosts, "" | "/")) => hosts,
                Ok(_) => {
                    return Err(
                        self.error(host.span(), "a credential's host has no path; a rule can")
                    );
                }
                Err(cause) => return Err(self.error(host.span(), cause)),
            });
        }
        if let Some(attach) = &table.attach {
            credential.attach = self.attach(attach)?;
        }
        credential.ttl = self.parsed(&table.ttl, parse_duration)?.unwrap_or(credential.ttl);
        credential.ask = table.ask;
        credential.plain_http = table.plain_http;
        credential.scope = table.scope.clone();
        credential.env = table.env.clone();
        credential.user = table.user.clone();
        credential.user_env = table.user_env.clone();
        Ok(credential)
    }

    fn attach(&self, written: &Spanned<String>) -> Result<Attach> {
        let (kind, name) = written.get_ref().split_once(':').unwrap_or((written.get_ref(), ""));
        Ok(match (kind.trim().to_lowercase().as_str(), name.trim()) {
            ("auto", "") => Attach::Auto,
            ("bearer", "") => Attach::Bearer,
            ("basic", "") => Attach::Basic,
            ("sigv4", "") => Attach::SigV4,
            ("expose", "") => Attach::Expose,
            ("header", name) => Attach::Header(name.into()),
            ("query", name) => Attach::Query(name.into()),
            _ => {
                let known =
                    ["auto", "bearer", "basic", "header:NAME", "query:NAME", "sigv4", "expose"];
                let hint = hint(kind, known.into_iter());
                return Err(self.error(
                    written.span(),
                    format_args!("\"{written}\" is no way to attach{hint}"),
                ));
            }
        })
    }
}
