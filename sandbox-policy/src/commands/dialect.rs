//! Which flags of well-known programs take a value. Any other flag is read both ways.

pub(crate) struct Dialect {
    with_value: &'static str,
    without_value: &'static str,
    synonyms: &'static [(&'static str, &'static str)],
    /// Go's flags: `-name` and `--name` are the same, and letters do not combine.
    pub(super) has_long_short_flags: bool,
}

const UNKNOWN: Dialect = Dialect {
    with_value: "",
    without_value: "--help --version",
    synonyms: &[],
    has_long_short_flags: false,
};

const KUBECTL: Dialect = Dialect {
    with_value: "--namespace --context --cluster --user --kubeconfig --server --token --as --as-group --as-uid --v --request-timeout \
                 --certificate-authority --client-certificate --client-key --cache-dir --tls-server-name --output --selector \
                 --container --field-selector --since --tail --timeout --grace-period --replicas --sort-by",
    without_value: "--all-namespaces --all --force --now --watch --follow --previous --insecure-skip-tls-verify --ignore-not-found --help",
    synonyms: &[
        ("-n", "--namespace"),
        ("-s", "--server"),
        ("-o", "--output"),
        ("-l", "--selector"),
        ("-c", "--container"),
        ("-v", "--v"),
        ("-A", "--all-namespaces"),
    ],
    ..UNKNOWN
};

const TERRAFORM: Dialect = Dialect {
    with_value: "--var --var-file --target --out --state --replace",
    without_value: "--auto-approve --destroy --no-color --json --help --version",
    synonyms: &[],
    has_long_short_flags: true,
};

const GIT: Dialect = Dialect {
    with_value: "-C -c --git-dir --work-tree --namespace --config-env --shallow-file",
    without_value: "--no-pager --paginate -P --bare --no-replace-objects --literal-pathspecs --no-optional-locks --force --hard --help --version \
        --atomic --dry-run --force-if-includes --helper-status --no-progress --progress --quiet --stateless-rpc --thin --verbose",
    synonyms: &[("-f", "--force")],
    ..UNKNOWN
};

const AWS: Dialect = Dialect {
    with_value: "--profile --region --output --query --endpoint-url --color --ca-bundle",
    without_value: "--debug --no-cli-pager --no-paginate --no-verify-ssl --no-sign-request --version",
    ..UNKNOWN
};

const HELM: Dialect = Dialect {
    with_value: "--namespace --kube-context --kubeconfig",
    without_value: "--debug --help",
    synonyms: &[("-n", "--namespace")],
    ..UNKNOWN
};

const CARGO: Dialect = Dialect {
    with_value: "--color --config -C -Z",
    without_value: "-q --quiet -v -vv --verbose --offline --locked --frozen --help --version -V",
    ..UNKNOWN
};

impl Dialect {
    pub(crate) fn of(program: &str) -> &'static Self {
        match program {
            "kubectl" | "oc" => &KUBECTL,
            "terraform" | "tofu" => &TERRAFORM,
            "git" => &GIT,
            "aws" => &AWS,
            "helm" => &HELM,
            "cargo" => &CARGO,
            _ => &UNKNOWN,
        }
    }

    pub(super) fn is_same_flag(&self, first: &str, second: &str) -> bool {
        let long = |flag: &str| {
            self.synonyms.iter().find(|(short, _)| *short == flag).map(|(_, long)| *long)
        };
        if self.has_long_short_flags {
            first.trim_start_matches('-') == second.trim_start_matches('-')
        } else {
            long(first).unwrap_or(first) == long(second).unwrap_or(second)
        }
    }

    /// Whether the flag takes the next word as its value, if that is known.
    pub(super) fn takes_value(&self, flag: &str) -> Option<bool> {
        let lists =
            |names: &str| names.split_whitespace().any(|name| self.is_same_flag(name, flag));
        if self.split(flag).1.is_some() || lists(self.without_value) {
            Some(false)
        } else {
            lists(self.with_value).then_some(true)
        }
    }

    /// The name of a flag, and the value attached to it, as in `--name=value` or `-nvalue`.
    pub(super) fn split<'a>(&self, flag: &'a str) -> (&'a str, Option<&'a str>) {
        let is_short_with_value = |short: &str| {
            !self.has_long_short_flags
                && short != "--"
                && self.with_value.split_whitespace().any(|name| self.is_same_flag(name, short))
        };
        match flag
            .split_at_checked(2)
            .filter(|(short, rest)| !rest.is_empty() && is_short_with_value(short))
        {
            Some((short, rest)) => (short, Some(rest.strip_prefix('=').unwrap_or(rest))),
            None => flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value))),
        }
    }
}
