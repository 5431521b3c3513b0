# A right server with a process for each client. It passes a body on line by line, and keeps its
# connection to a neighbour from one session to the next. It reads its table.
use strict;
use IO::Select;
use IO::Socket::INET;
use Socket qw(IPPROTO_TCP TCP_NODELAY);

$SIG{PIPE} = $SIG{CHLD} = 'IGNORE';
my (%route, %peer, %port_of, %link);
my $listeners = IO::Select->new;
while (<STDIN>) {
    my ($kind, $key, @rest) = split;
    $route{$key} = $rest[0] if $kind eq 'route';
    $peer{$key} = join ':', @rest if $kind eq 'peer';
    next if $kind ne 'listen';
    my $socket = IO::Socket::INET->new(LocalAddr => join(':', @rest), Listen => 128, ReuseAddr => 1) or die $!;
    $port_of{$socket} = $key;
    $listeners->add($socket);
}

sub dial {
    my $link = IO::Socket::INET->new($peer{$_[0]}) or return undef;
    $link->setsockopt(IPPROTO_TCP, TCP_NODELAY, 1);
    return $link;
}

sub ask {
    my ($port, $command) = @_;
    my $link = $link{$port} or return 400;
    print $link $command;
    my $reply = <$link>;
    delete $link{$port} unless $reply;
    return $reply ? substr($reply, 0, 3) : 401;
}

sub serve {
    my ($client, $source) = @_;
    my $session;
    while (my $line = <$client>) {
        my $code = 300;
        if ($line =~ /\ATO:(.*)\n/) {
            my ($name, $port) = ($1, $route{$1});
            $code = !defined $port ? 301 : $port == $source ? 303 : $port ? 100 : 101;
            if ($code < 200) {
                ask($session, "QUIT\n") if $session;
                if ($port && ask($port, "TO:$name\n") > 101) {
                    $link{$port} = dial($port);
                    $code = 400 if ask($port, "TO:$name\n") > 101;
                }
                $session = $code < 200 ? $port : undef;
            }
        } elsif ($line eq "DATA\n") {
            my $link = $session && $link{$session};
            until ($line =~ s/\\./x/gr =~ /\.\n\z/) {
                print $link $line if $link;
                $line = <$client> // return;
            }
            $code = !defined $session ? 302 : $session ? ask($session, $line) : 101;
            $code = 100 if $session && $code == 101;
        } elsif ($line eq "QUIT\n") {
            $code = defined $session ? 200 : 302;
            ask($session, "QUIT\n") if $session;
            undef $session;
        }
        print $client "$code\n";
    }
}

while (1) {
    for my $listener ($listeners->can_read) {
        my $client = $listener->accept or next;
        next if fork;
        my $port = $port_of{$listener};
        close $_ for $listeners->handles;
        serve($client, $port);
        exit;
    }
}
